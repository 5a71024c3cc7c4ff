/* The names and descriptions of errors. */
#include "bindings/fake_cuda/driver/driver.h"

typedef struct {
  CUresult code;
  const char *driver_name, *runtime_name, *text;
} error;

#define ERROR(driver_name, runtime_name, text) NUMBERED(CUDA_ERROR_##driver_name, driver_name, runtime_name, text)
/* For an error that older toolkits have no name for. */
#define NUMBERED(code, driver_name, runtime_name, text) \
  { (CUresult)(code), "CUDA_ERROR_" #driver_name, "cudaError" #runtime_name, text }

/* Jobs match on some of these texts, so they are the runtime's. */
static const error errors[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "cudaSuccess", "no error"},
    ERROR(INVALID_VALUE, InvalidValue, "invalid argument"),
    ERROR(OUT_OF_MEMORY, MemoryAllocation, "out of memory"),
    ERROR(NOT_INITIALIZED, InitializationError, "initialization error"),
    ERROR(DEINITIALIZED, CudartUnloading, "driver shutting down"),
    ERROR(NO_DEVICE, NoDevice, "no CUDA-capable device is detected"),
    ERROR(INVALID_DEVICE, InvalidDevice, "invalid device ordinal"),
    ERROR(INVALID_CONTEXT, DeviceUninitialized, "invalid device context"),
    ERROR(PEER_ACCESS_UNSUPPORTED, PeerAccessUnsupported, "peer access is not supported between these two devices"),
    ERROR(OPERATING_SYSTEM, OperatingSystem, "OS call failed or operation not supported on this OS"),
    ERROR(INVALID_HANDLE, InvalidResourceHandle, "invalid resource handle"),
    ERROR(ILLEGAL_STATE, IllegalState, "the operation cannot be performed in the present state"),
    ERROR(NOT_FOUND, SymbolNotFound, "named symbol not found"),
    ERROR(NOT_READY, NotReady, "device not ready"),
    ERROR(PEER_ACCESS_ALREADY_ENABLED, PeerAccessAlreadyEnabled, "peer access is already enabled"),
    ERROR(PEER_ACCESS_NOT_ENABLED, PeerAccessNotEnabled, "peer access has not been enabled"),
    ERROR(HOST_MEMORY_ALREADY_REGISTERED, HostMemoryAlreadyRegistered,
          "part or all of the requested memory range is already mapped"),
    ERROR(HOST_MEMORY_NOT_REGISTERED, HostMemoryNotRegistered,
          "pointer does not correspond to a registered memory region"),
    ERROR(NOT_SUPPORTED, NotSupported, "operation not supported"),
    ERROR(STREAM_CAPTURE_UNSUPPORTED, StreamCaptureUnsupported, "operation not permitted when stream is capturing"),
    ERROR(STREAM_CAPTURE_INVALIDATED, StreamCaptureInvalidated,
          "operation failed due to a previous error during capture"),
    ERROR(STREAM_CAPTURE_MERGE, StreamCaptureMerge, "operation would result in a merge of separate capture sequences"),
    ERROR(STREAM_CAPTURE_UNMATCHED, StreamCaptureUnmatched, "capture was not ended in the same stream as it began"),
    ERROR(STREAM_CAPTURE_IMPLICIT, StreamCaptureImplicit,
          "operation would make the legacy stream depend on a capturing blocking stream"),
    ERROR(CAPTURED_EVENT, CapturedEvent, "operation not permitted on an event last recorded in a capturing stream"),
    ERROR(STREAM_CAPTURE_WRONG_THREAD, StreamCaptureWrongThread,
          "attempt to terminate a thread-local capture sequence from another thread"),

    /* The sticky errors. */
    ERROR(ECC_UNCORRECTABLE, ECCUncorrectable, "uncorrectable ECC error encountered"),
    ERROR(NVLINK_UNCORRECTABLE, NvlinkUncorrectable, "uncorrectable NVLink error detected during the execution"),
    NUMBERED(226, CONTAINED, Contained, "Invalid access of peer GPU memory over nvlink or a hardware error"),
    ERROR(ILLEGAL_ADDRESS, IllegalAddress, "an illegal memory access was encountered"),
    ERROR(LAUNCH_TIMEOUT, LaunchTimeout, "the launch timed out and was terminated"),
    ERROR(ASSERT, Assert, "device-side assert triggered"),
    ERROR(HARDWARE_STACK_ERROR, HardwareStackError, "hardware stack error"),
    ERROR(ILLEGAL_INSTRUCTION, IllegalInstruction, "an illegal instruction was encountered"),
    ERROR(MISALIGNED_ADDRESS, MisalignedAddress, "misaligned address"),
    ERROR(INVALID_ADDRESS_SPACE, InvalidAddressSpace, "operation not supported on global/shared address space"),
    ERROR(INVALID_PC, InvalidPc, "invalid program counter"),
    ERROR(LAUNCH_FAILED, LaunchFailure, "unspecified launch failure"),
    NUMBERED(721, TENSOR_MEMORY_LEAK, TensorMemoryLeak, "tensor memory not completely freed"),
    NUMBERED(810, MPS_CLIENT_TERMINATED, MpsClientTerminated, "the MPS client has been terminated by the server"),
    ERROR(EXTERNAL_DEVICE, ExternalDevice, "an async error has occured in external entity outside of CUDA"),
};

static const error *find(CUresult code) {
  static const error other = ERROR(UNKNOWN, Unknown, "an error of the fake driver");
  for (size_t i = 0; i < MP_COUNT(errors); i++) {
    if (errors[i].code == code) return &errors[i];
  }
  return &other;
}

CUresult cuGetErrorName(CUresult code, const char **name) {
  *name = find(code)->driver_name;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult code, const char **text) {
  *text = find(code)->text;
  return CUDA_SUCCESS;
}

const char *runtime_error_name(CUresult code) { return find(code)->runtime_name; }

/* The driver's log, which PyTorch adds to its error messages, stays empty. */
EXPORT(cuLogsRegisterCallback, void *function, void *argument, void **handle) {
  if (handle) *handle = function;
  return 0;
}

EXPORT(cuLogsUnregisterCallback, void) { return 0; }
