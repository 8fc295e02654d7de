//! Modules, and ebbflow's own two kernels, which are acted out from their parameters.

use crate::codes::*;
use crate::driver::{Driver, driver};
use crate::memory::Kind;
use crate::streams::Work;
use ebbflow::sim::engine::Task;
use std::ffi::{CStr, c_char, c_uint, c_void};

// As in `ranges.ptx`.
const THREADS: c_uint = 256;
const TILE: u64 = 16 << 10;
const TABLE_WORDS: usize = 504;

pub struct Module {
    pub context: Handle,
    source: String,
}

#[derive(Clone, Copy)]
pub struct Function {
    module: Handle,
    kernel: Kernel,
}

#[derive(Clone, Copy)]
enum Kernel {
    Pattern,
    Ranges,
}

struct Launch {
    device: u32,
    blocks: c_uint,
    threads: c_uint,
    arguments: *const *const c_void,
}

impl Launch {
    /// # Safety
    /// The kernel's parameter number `index` must be a `T`.
    unsafe fn argument<T>(&self, index: usize) -> T {
        // SAFETY: the caller of the launch gives a pointer to each parameter.
        unsafe { self.arguments.add(index).read().cast::<T>().read_unaligned() }
    }

    fn pattern(&self) -> Result<Vec<Work>> {
        // SAFETY: the kernel has five parameters of 64 bits.
        let [address, len, seed, _multiplier, verdict] = std::array::from_fn(|at| unsafe { self.argument::<u64>(at) });
        if !(address | verdict).is_multiple_of(8) {
            return Err(misuse(INVALID_VALUE, "the pattern kernel needs aligned words".into()));
        }
        Ok(vec![Work::Device(Task::pattern(address, len, seed, verdict), self.device)])
    }

    fn ranges(&self, driver: &Driver) -> Result<Vec<Work>> {
        // SAFETY: these are the kernel's four parameters.
        let (table, word, entries, stride): ([u64; TABLE_WORDS], u64, u32, u32) =
            unsafe { (self.argument(0), self.argument(1), self.argument(2), self.argument(3)) };
        let wrong = || misuse(INVALID_VALUE, "the table of ranges does not match the launch".into());
        let words = stride as usize / 8;
        let table = table.get(..entries as usize * words).filter(|_| matches!(stride, 16 | 24)).ok_or_else(wrong)?;
        let (mut work, mut tiles) = (Vec::new(), 0);
        for entry in table.chunks(words) {
            let (to, len) = (entry[0], entry[1] & u64::from(u32::MAX));
            if entry[1] >> 32 != tiles || len == 0 {
                return Err(wrong());
            }
            tiles += (to % 16 + len).div_ceil(TILE);
            let end = |address| driver.kind_of(address, len).map(|kind| (address, kind == Kind::Shared));
            work.push(match entry.get(2) {
                // SAFETY: only pinned or managed memory counts as on the host, and freeing it waits for queued work.
                Some(&from) => unsafe { Driver::copy(end(to)?, end(from)?, len, self.device) },
                None => driver.fill(to, len, word.rotate_right(to as u32 % 8 * 8).to_le_bytes(), self.device)?,
            });
        }
        (tiles == self.blocks.into() && self.threads == THREADS).then_some(work).ok_or_else(wrong)
    }
}

/// # Safety
/// `text` must be null or end in a zero byte.
unsafe fn read_text(text: *const c_char) -> Result<String> {
    require(!text.is_null(), INVALID_VALUE)?;
    // SAFETY: passed on to the caller.
    Ok(unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

entries! {
    fn cuModuleLoadData(out: Out<Handle>, image: *const c_char) {
        let mut driver = driver();
        // SAFETY: PTX ends in a zero byte, and a binary has one in its header.
        let source = unsafe { read_text(image) }?;
        let (context, module) = (driver.current()?, driver.new_handle());
        put(out, module)?;
        driver.modules.insert(module, Module { context, source });
        Ok(())
    }

    fn cuModuleUnload(module: Handle) {
        driver().modules.remove(&module).map(drop).ok_or_else(|| dead("module", module))
    }

    fn cuModuleGetFunction(out: Out<Handle>, module: Handle, name: *const c_char) {
        let mut driver = driver();
        // SAFETY: a name ends in a zero byte.
        let name = unsafe { read_text(name) }?;
        let source = &driver.modules.get(&module).ok_or_else(|| dead("module", module))?.source;
        require(source.contains(&format!(".entry {name}(")), NOT_FOUND)?;
        let kernel = match name.as_str() {
            "pattern" => Kernel::Pattern,
            "ranges" => Kernel::Ranges,
            _ => return Err(NOT_SUPPORTED.into()),
        };
        let function = driver.new_handle();
        put(out, function)?;
        driver.functions.insert(function, Function { module, kernel });
        Ok(())
    }

    fn cuLaunchKernel(
        function: Handle,
        blocks: c_uint, blocks_y: c_uint, blocks_z: c_uint,
        threads: c_uint, threads_y: c_uint, threads_z: c_uint,
        _shared_bytes: c_uint, handle: Handle, arguments: *const *const c_void, extra: usize,
    ) {
        let mut driver = driver();
        let found = driver.functions.get(&function).and_then(|it| Some((it.kernel, driver.modules.get(&it.module)?)));
        let (kernel, &Module { context, .. }) = found.ok_or_else(|| dead("function", function))?;
        let stream = driver.stream(handle)?;
        require(driver.current()? == context && driver.streams[&stream].context == context, INVALID_HANDLE)?;
        require(blocks > 0 && (1..=1024).contains(&threads) && !arguments.is_null(), INVALID_VALUE)?;
        require([blocks_y, blocks_z, threads_y, threads_z] == [1; 4] && extra == 0, NOT_SUPPORTED)?;
        let launch = Launch { device: driver.current_device()? as u32, blocks, threads, arguments };
        let work = match kernel {
            Kernel::Pattern => launch.pattern(),
            Kernel::Ranges => launch.ranges(&driver),
        };
        work?.into_iter().try_for_each(|work| driver.enqueue(work, handle))
    }
}
