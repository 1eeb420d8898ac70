# The page accounting cannot reach the device: it links nothing but core.
attnd_module(attnd_pages FOLDERS pages PUBLIC attnd_core)

find_library(SODIUM_LIBRARY sodium REQUIRED)
attnd_module(attnd_kvcache PUBLIC attnd_pages attnd_tensors attnd_delta ${SODIUM_LIBRARY})
