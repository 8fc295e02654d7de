//! A cudarc program that knows nothing of ebbflow, to run under `ebbflow run --preload`.

use cudarc::driver::{CudaContext, DriverError};

fn main() -> Result<(), DriverError> {
    let context = CudaContext::new(0)?;
    for stream in [context.default_stream(), context.new_stream()?] {
        let values = Vec::from_iter(0..1_u32 << 20);
        let (first, mut second) = (stream.clone_htod(&values)?, stream.alloc_zeros(values.len())?);
        stream.memcpy_dtod(&first, &mut second)?;
        drop(first);
        let _reuser = stream.alloc_zeros::<u32>(values.len())?;
        let back = stream.clone_dtoh(&second)?;
        stream.synchronize()?;
        assert!(back == values);
    }
    Ok(())
}
