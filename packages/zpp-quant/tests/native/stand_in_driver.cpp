// Stands in for libcuda, with two GPUs whose memory is the host's.
//
// It takes the modules that NVRTC really makes, but runs the kernel of the same symbol from
// cuda_on_host.cpp under the warp emulator. It refuses what the driver would, with the same codes.
#include <dlfcn.h>

#include <string>

#include "cuda_on_host.cpp"

namespace {

enum Status { kSuccess = 0, kInvalidValue = 1, kNotInitialized = 3, kInvalidDevice = 101 };
enum { kInvalidImage = 200, kInvalidContext = 201, kInvalidHandle = 400, kNotFound = 500 };

struct Context {
  int device;
} contexts[] = {{0}, {1}};

struct Module {
  const Context* context;
  std::string ptx;  // Empty for machine code.
};

struct Function {
  const Context* context;
  Kernel* kernel;
};

bool is_initialized;
thread_local std::vector<const Context*> stack;

}  // namespace

extern "C" {

// What tests set, and what they read.
int version, architecture, load_status;
int modules, ptx_modules, launches, last_device;
void* last_stream;
int stack_depth() { return stack.size(); }

int cuInit(unsigned flags) { return is_initialized = !flags, flags ? kInvalidValue : kSuccess; }
int cuDriverGetVersion(int* result) { return *result = version, kSuccess; }
int cuGetErrorString(int, const char** text) { return *text = "said the stand-in", kSuccess; }

int cuDeviceGet(int* device, int ordinal) {
  if (!is_initialized) return kNotInitialized;
  if (ordinal < 0 || ordinal > 1) return kInvalidDevice;
  return *device = ordinal, kSuccess;
}

int cuDeviceGetAttribute(int* result, int attribute, int) {
  if (attribute != 75 && attribute != 76) return kInvalidValue;
  return *result = attribute == 75 ? architecture / 10 : architecture % 10, kSuccess;
}

int cuDevicePrimaryCtxRetain(const Context** context, int device) {
  return *context = &contexts[device], kSuccess;
}

int cuCtxPushCurrent_v2(const Context* context) {
  if (context != &contexts[0] && context != &contexts[1]) return kInvalidContext;
  return stack.push_back(context), kSuccess;
}

int cuCtxPopCurrent_v2(const Context** context) {
  if (stack.empty()) return kInvalidContext;
  return *context = stack.back(), stack.pop_back(), kSuccess;
}

int cuModuleLoadData(Module** module, const char* image) {
  if (stack.empty()) return kInvalidContext;
  if (load_status) return load_status;
  const bool is_ptx = std::strncmp(image, "\177ELF", 4) != 0;
  if (is_ptx) {
    const char* target = std::strstr(image, ".target sm_");
    if (!target || std::atoi(target + 11) > architecture) return kInvalidImage;
  }
  ++modules, ptx_modules += is_ptx;
  return *module = new Module{stack.back(), is_ptx ? image : ""}, kSuccess;
}

int cuModuleGetFunction(Function** function, const Module* module, const char* symbol) {
  if (stack.empty() || stack.back() != module->context) return kInvalidContext;
  const std::string entry = std::string(".entry ") + symbol + "(";
  if (!module->ptx.empty() && module->ptx.find(entry) == std::string::npos) return kNotFound;
  Dl_info self;
  dladdr(contexts, &self);
  void* kernel = dlsym(dlopen(self.dli_fname, RTLD_NOW), symbol);
  if (!kernel) return kNotFound;
  return *function = new Function{module->context, reinterpret_cast<Kernel*>(kernel)}, kSuccess;
}

int cuLaunchKernel(const Function* function, unsigned grid, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
  if (stack.empty()) return kInvalidContext;
  if (stack.back() != function->context) return kInvalidHandle;
  const bool is_flat = grid_y == 1 && grid_z == 1 && threads_y == 1 && threads_z == 1;
  if (!is_flat || !grid || threads > kMaxThreads || shared_bytes || extra) return kInvalidValue;
  Problem problem;
  std::memcpy(&problem, arguments[0], sizeof problem);
  ++launches, last_device = stack.back()->device, last_stream = stream;
  emulator::launch(grid, threads, [&] { function->kernel(problem); });
  return kSuccess;
}

}  // extern "C"
