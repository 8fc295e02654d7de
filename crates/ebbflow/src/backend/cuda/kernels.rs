//! Kernels shipped as PTX, which the driver compiles on first use.

use super::api::{Handle, driver};
use super::context::Entered;
use crate::Result;
use crate::backend::{RawStream, lock, pattern};
use std::ffi::c_void;
use std::sync::Mutex;

const THREADS: u32 = 256;
const MOST_BLOCKS: u64 = 8192;

#[derive(Default)]
pub(super) struct Kernels {
    pattern: Mutex<Option<Handle>>,
}

impl Kernels {
    fn pattern_function(&self, context: &Entered) -> Result<Handle> {
        let mut loaded = lock(&self.pattern);
        if let Some(function) = *loaded {
            return Ok(function);
        }
        let source = concat!(include_str!("pattern.ptx"), "\0");
        let (mut module, mut function) = (0, 0);
        // SAFETY: both strings end in a zero byte, and each call writes one handle.
        unsafe {
            driver!(context.api, cuModuleLoadData(&mut module, source.as_ptr().cast()))?;
            driver!(context.api, cuModuleGetFunction(&mut function, module, c"pattern".as_ptr()))?;
        }
        Ok(*loaded.insert(function))
    }

    /// Writes the test pattern, or checks it if `verdict` is not zero.
    ///
    /// # Safety
    /// As for [`Backend::enqueue`](crate::backend::Backend::enqueue).
    pub unsafe fn pattern(
        &self,
        context: &Entered,
        [address, len, seed, verdict]: [u64; 4],
        stream: RawStream,
    ) -> Result<()> {
        let function = self.pattern_function(context)?;
        let blocks = len.div_ceil(8 * u64::from(THREADS)).clamp(1, MOST_BLOCKS) as u32;
        let mut values = [address, len, seed, pattern::MULTIPLIER, verdict];
        let mut pointers = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let (arguments, extra) = (pointers.as_mut_ptr(), std::ptr::null_mut());
        // SAFETY: the arguments match the kernel's five parameters, and the caller vouches for the memory.
        unsafe {
            driver!(context.api, cuLaunchKernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments, extra))
        }
        .map(drop)
    }
}
