attnd_module(attnd_tensors PUBLIC attnd_device PRIVATE rt)
