"""Asks NVIDIA's driver library itself, as torch will. nvidia-smi can work where that does not."""

import ctypes

from .toolkit import DRIVER, Unfit

_FIRST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_MIN_CAPABILITY = (7, 5)  # of CUDA 13 and of FlashInfer
_CAPABILITY_ATTRIBUTES = (75, 76)


def check_driver(cuda_major: int) -> str:
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError as error:
        raise Unfit(f"NVIDIA's driver is missing ({error}). Install it, or give the container a GPU") from None
    major, minor = divmod(_number(driver, "cuDriverGetVersion") // 10, 100)
    if major < cuda_major:
        release = f"driver {_FIRST_DRIVER[cuda_major]} or later" if cuda_major in _FIRST_DRIVER else "a later driver"
        raise Unfit(f"the driver runs CUDA {major}.{minor}, and the engine needs {cuda_major}. Install {release}")
    _call(driver, "cuInit", 0)
    gpus = [_gpu(driver, _number(driver, "cuDeviceGet", index)) for index in range(_number(driver, "cuDeviceGetCount"))]
    if not gpus:
        raise Unfit("the driver shows no GPU. See CUDA_VISIBLE_DEVICES")
    return f"CUDA {major}.{minor}, with {', '.join(gpus)}"


def _gpu(driver: ctypes.CDLL, device: int) -> str:
    name = ctypes.create_string_buffer(256)
    _call(driver, "cuDeviceGetName", name, len(name), device)
    major, minor = (_number(driver, "cuDeviceGetAttribute", part, device) for part in _CAPABILITY_ATTRIBUTES)
    gpu = f"{name.value.decode()} (compute capability {major}.{minor})"
    if (major, minor) < _MIN_CAPABILITY:
        raise Unfit(f"{gpu} is too old. The engine needs Turing or later")
    return gpu


def _number(driver: ctypes.CDLL, function: str, *arguments: int) -> int:
    number = ctypes.c_int()
    _call(driver, function, ctypes.byref(number), *arguments)
    return number.value


def _call(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := driver[function](*arguments):
        cause = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(cause))
        words = (cause.value or b"unknown error").decode()
        raise Unfit(f"{function} fails with error {status}: {words}. See nvidia-smi and CUDA_VISIBLE_DEVICES")
