/* Leads Khronos's ICD loader to the driver that OCL_ICD_VENDORS names. OCL_ICD_FILENAMES names this.
 *
 * Khronos's loader takes only a folder in OCL_ICD_VENDORS, but libraries in OCL_ICD_FILENAMES.
 * ocl-icd, from 2.3.5, takes a library in both, and would list the platform twice. It passes over
 * one that offers no clGetPlatformInfo, which Khronos's loader never asks for, so this hides it.
 */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef void *address_finder(const char *name);

__attribute__((visibility("default"))) address_finder clGetExtensionFunctionAddress;

void *clGetExtensionFunctionAddress(const char *name) {
    const char *path = getenv("OCL_ICD_VENDORS");
    if (!path || !name || strcmp(name, "clGetPlatformInfo") == 0) return NULL;
    /* It is never closed: the loader goes on calling the driver. */
    void *driver = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    address_finder *find = NULL;
    if (driver) *(void **)&find = dlsym(driver, "clGetExtensionFunctionAddress");
    return find ? find(name) : NULL;
}
