/* As much of the CUDA driver as Triton calls to load and launch a kernel. It shows each launch, and runs none. */
#include <cuda.h>
#include <string.h>

typedef void shown(CUfunction function, const long *settings, unsigned count, void **parameters);
static shown *show;
static long modules;
static int carveouts[4096];  /* of each function, in percent. 0 if none was asked for */

void show_launches(shown *to) { show = to; }
int carveout_of(long function) { return carveouts[function]; }

CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)1, 0; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) { return *value = 227 << 10, 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = (CUmodule)++modules, 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name) { return *f = (CUfunction)module, 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction f) { return *value = 1024, 0; }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute name, int value) {
    if (name == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) carveouts[(long)f] = value;
    return 0;
}
CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config) { return 0; }
CUresult cuPointerGetAttribute(void *to, CUpointer_attribute name, CUdeviceptr at) { return *(CUdeviceptr *)to = at, 0; }

/* The map holds everything that it was made from, and reaches the launch as a parameter. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *tensor,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *block,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    cuuint64_t *next = memset(map, 0, sizeof *map);
    *next++ = (cuuint64_t)tensor;
    *next++ = type | rank << 5 | interleave << 8 | swizzle << 10 | promotion << 13 | fill << 16;
    for (unsigned at = 0; at < rank; at++) {
        *next++ = sizes[at] | (cuuint64_t)block[at] << 40 | (cuuint64_t)steps[at] << 56;
        *next++ = at + 1 < rank ? strides[at] : 0;
    }
    return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    long settings[32] = {c->gridDimX,  c->gridDimY,  c->gridDimZ,       c->blockDimX,
                         c->blockDimY, c->blockDimZ, c->sharedMemBytes, (long)c->hStream};
    unsigned count = 8;
    for (unsigned at = 0; at < c->numAttrs; at++) {
        settings[count++] = c->attrs[at].id;
        settings[count++] = *(int *)&c->attrs[at].value;
    }
    show(function, settings, count, parameters);
    return 0;
}
