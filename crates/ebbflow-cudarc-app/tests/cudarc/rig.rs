//! What the tests share.

use cudarc::driver::{CudaContext, CudaStream};
use ebbflow::{Buffer, Config, HostPool, Pool, Stream};
use std::sync::Arc;
use std::time::Duration;

pub const MIB: usize = 1 << 20;

/// A pool, and one stream as each library knows it.
pub struct Rig {
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
    pub ours: Stream,
    pub pool: Pool,
}

impl Rig {
    pub fn new(settings: &str) -> Self {
        Self::on(CudaContext::new(0).unwrap().new_stream().unwrap(), settings)
    }

    pub fn on(stream: Arc<CudaStream>, settings: &str) -> Self {
        let ours = ebbflow::cudarc::stream(&stream).unwrap();
        let pool = Pool::with_config(ours.device(), &settings.parse().unwrap()).unwrap();
        Self { context: stream.context().clone(), stream, ours, pool }
    }

    pub fn filled(&self, len: usize, byte: u8) -> Buffer<u8> {
        let mut buffer = Buffer::zeroed(&self.pool, len, &self.ours).unwrap();
        buffer.fill_bytes(byte).unwrap();
        buffer
    }

    pub fn host_pool(&self) -> HostPool {
        HostPool::pinned(self.pool.device(), &Config::default()).unwrap()
    }

    /// Checks that all memory has come back, and that no error is waiting.
    pub fn finish(self) {
        self.pool.trim().unwrap();
        assert_eq!((self.pool.stats().live_bytes, self.pool.stats().held_bytes), (0, 0));
        self.context.check_err().unwrap();
    }
}

/// Holds `stream` back for long enough that unordered work would overtake it. No result depends on how long.
pub fn stall(stream: &Arc<CudaStream>) {
    let pause = || std::thread::sleep(Duration::from_millis(50));
    ebbflow::cudarc::stream(stream).unwrap().run_on_host(pause).unwrap();
}

pub fn copy(stream: &Arc<CudaStream>, to: &mut Buffer<u8>, from: &Buffer<u8>) -> ebbflow::Result<()> {
    Ok(stream.memcpy_dtod(&from.lend(stream)?, &mut to.lend_mut(stream)?)?)
}

pub fn holds(buffer: &Buffer<u8>, byte: u8) -> bool {
    buffer.to_vec().unwrap() == vec![byte; buffer.len()]
}
