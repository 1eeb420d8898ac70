attnd_module(attnd_scheduler FOLDERS . worker PUBLIC attnd_kvcache attnd_append)
