//! Per-stream scratch memory.

use crate::rig::on_sim;
use ebbflow::{Amount, Device, Error, Workspace};

const MIB: u64 = 1 << 20;

#[test]
fn a_workspace_only_grows_and_a_failed_reserve_keeps_its_memory() {
    on_sim(|rig| {
        rig.pool.set_limit(Some(Amount::Bytes(64 * MIB))).unwrap();
        let mut scratch = Workspace::new(&rig.pool, &rig.a).unwrap();
        assert_eq!((scratch.reserve(0).unwrap(), scratch.available_bytes().unwrap()), (0, 64 * MIB));
        let address = scratch.reserve(8 * MIB).unwrap();
        rig.sim.write(&rig.a, address, 8 * MIB, 1);
        assert_eq!(scratch.reserve(MIB).unwrap(), address);
        assert!(matches!(scratch.reserve(65 * MIB), Err(Error::OutOfMemory(_))));
        assert_eq!((scratch.address(), scratch.len()), (address, 8 * MIB));
        rig.sim.expect(&rig.a, address, 8 * MIB, 1);

        let most = scratch.available_bytes().unwrap();
        rig.sim.write(&rig.a, scratch.reserve(most).unwrap(), most, 2);
        assert_eq!((most, rig.pool.stats().live_bytes), (56 * MIB, 56 * MIB));
        scratch.release();
        assert!(scratch.is_empty());
        assert!(matches!(Workspace::new(&rig.pool, &Device::host().default_stream()), Err(Error::WrongDevice)));
    });
}
