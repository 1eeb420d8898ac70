# Plain double-precision definitions of the ops, which tests and benchmarks check against.
attnd_module(attnd_reference FOLDERS reference PUBLIC attnd_device)
