/* The shared library is the op libraries linked whole. This file proves that its one public
 * header compiles alone. */
#include <attnd/attnd.h>
