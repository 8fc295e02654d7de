//! Errors from each library in the other's terms.

use crate::Error;
use crate::error::DriverErrorKind;
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaStream, DriverError};

impl From<DriverError> for Error {
    fn from(DriverError(code): DriverError) -> Self {
        let kind = match code {
            CUresult::CUDA_ERROR_DEINITIALIZED => return Self::ShutDown,
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => DriverErrorKind::Exhausted,
            _ => DriverErrorKind::Other,
        };
        kind.error("a cudarc call", code as i32, format!("{code:?}"))
    }
}

/// Leaves `error` for cudarc's next call to return, which is what cudarc does where it cannot return one.
pub(super) fn record(stream: &CudaStream, error: &Error) {
    let code = match error {
        Error::Capturing(_) => CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
        Error::InvalidArgument(_) => CUresult::CUDA_ERROR_INVALID_VALUE,
        Error::Forked => CUresult::CUDA_ERROR_NOT_INITIALIZED,
        Error::ShutDown => CUresult::CUDA_ERROR_DEINITIALIZED,
        error if error.is_exhausted() => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        _ => CUresult::CUDA_ERROR_UNKNOWN,
    };
    stream.context().record_err::<()>(Err(DriverError(code)));
}

pub(super) fn read_only() -> Error {
    Error::InvalidArgument("the guard was taken to read".into())
}
