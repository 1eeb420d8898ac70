/* The CUDA runtime is linked statically and the driver not at all, so its functions are looked up.
 */
#pragma once

/* A function of the driver's interface as of CUDA 12.0, or NULL. */
void *cuda_driver_function(const char *name);
