attnd_module(attnd_kvcache PUBLIC attnd_core)
