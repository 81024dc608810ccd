// A stand-in for NVIDIA's driver library, compiled against the real `cuda.h` and launching on the model.
//
// It refuses what the header says the driver refuses: a call without a context, a handle from another context, too
// many threads, and shared memory that wasn't asked for or isn't there. A "cubin" is the path of a shared library.
#define _TILELANG_CUDA_STUB_INCLUDE_GUARD  // the copy is the one in TileLang's wheel
#include <cuda.h>
#include <dlfcn.h>

#include <string>
#include <vector>

#include "threads.h"

struct CUctx_st {
  int major, minor, most_shared_kib;
};

struct CUmod_st {
  CUcontext context;
  void* library;
};

struct CUfunc_st {
  CUcontext context;
  std::string name;
  void (*kernel)(void**);
  int most_threads;
  int most_shared_bytes = 48 << 10;
};

struct CUstream_st {
  CUcontext context;
  bool is_capturing;
};

namespace {

constexpr int kMultiprocessors = 3;
// One primary context for each GPU, in the order of `GPUS` in backend.py.
CUctx_st gpus[] = {{9, 0, 227}, {8, 0, 163}, {10, 0, 227}, {8, 6, 99}, {7, 5, 64}};

bool is_initialised;
thread_local std::vector<CUcontext> context_stack;
CUfunction last_function;
CUstream last_stream;

CUcontext current() { return context_stack.empty() ? nullptr : context_stack.back(); }

}  // namespace

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_INVALID_IMAGE ? "device kernel image is invalid" : "refused by the model's driver";
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  is_initialised = true;
  return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (!is_initialised) return CUDA_ERROR_NOT_INITIALIZED;
  *device = ordinal;
  return ordinal >= 0 && ordinal < std::size(gpus) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = kMultiprocessors; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = gpus[device].major; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = gpus[device].minor; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &gpus[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = current();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  *status = stream && stream->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW);
  if (!library) return CUDA_ERROR_INVALID_IMAGE;
  *module = new CUmod_st{current(), library};
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (module->context != current()) return CUDA_ERROR_INVALID_CONTEXT;
  void* entry = dlsym(module->library, (name + std::string("_entry")).c_str());
  void* bound = dlsym(module->library, (name + std::string("_bound")).c_str());
  if (!entry) return CUDA_ERROR_NOT_FOUND;
  *function = new CUfunc_st{current(), name, reinterpret_cast<void (*)(void**)>(entry), *static_cast<int*>(bound)};
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  if (value > function->context->most_shared_kib << 10) return CUDA_ERROR_INVALID_VALUE;
  function->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (function->context != current() || (stream && stream->context != current())) return CUDA_ERROR_INVALID_HANDLE;
  if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || extra) return CUDA_ERROR_NOT_SUPPORTED;
  if (!grid_x || !block_x || block_x > function->most_threads) return CUDA_ERROR_INVALID_VALUE;
  if (shared_bytes > function->most_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  last_function = function;
  last_stream = stream;
  bool succeeded = model::cuda::run({function->kernel, arguments, int(grid_x), int(block_x), int(shared_bytes)});
  return succeeded ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

// For the tests.
extern "C" {
CUstream model_create_stream(int gpu, bool is_capturing) { return new CUstream_st{&gpus[gpu], is_capturing}; }
CUstream model_last_stream() { return last_stream; }
const char* model_last_kernel() { return last_function->name.c_str(); }
int model_last_gpu() { return last_function->context - gpus; }
int model_context_depth() { return context_stack.size(); }
}
