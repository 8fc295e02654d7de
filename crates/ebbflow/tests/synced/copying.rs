//! What moves, and what is zero.

use crate::rig::{KIB, MIB, Rig, all, on_sim};
use ebbflow::{Buffer, Config, Current, Error, HostPool, Synced};

#[test]
fn only_stale_ranges_move() {
    on_sim(|rig| {
        let mut data = rig.filled(MIB, 1);
        (0..3).for_each(|_| rig.expect(&data.read_on(.., &rig.pool, &rig.a).unwrap(), 1));
        assert_eq!(data.stats().uploaded_bytes, MIB as u64);
        (0..16).for_each(|at| data.write(at * KIB..at * KIB + 10).unwrap().fill(2));
        drop(data.read_on(.., &rig.pool, &rig.a).unwrap());
        assert_eq!((data.stats().uploaded_bytes, data.stats().transfers), (MIB as u64 + 160, 17));

        rig.write(&data.write_on(100..200, &rig.pool, &rig.a).unwrap(), 3);
        let current = data.current(..).unwrap();
        assert_eq!((current.host, current.devices), (false, vec![rig.sim.device().clone()]));
        assert!(data.current(200..).unwrap().host);
        assert_eq!(data.read(..).unwrap()[99..101], [1, 3]);
        assert_eq!(data.stats().downloaded_bytes, 100);
    });
}

#[test]
fn overwriting_copies_nothing_and_untouched_sides_are_never_allocated() {
    on_sim(|rig| {
        let mut data = Synced::<u8>::new(&rig.host, MIB).unwrap();
        assert_eq!(data.current(..).unwrap(), Current::default());
        rig.write(&data.overwrite_on(.., &rig.pool, &rig.a).unwrap(), 1);
        assert_eq!(rig.host.stats().allocations, 0);
        data.overwrite(..).unwrap().fill(2);
        rig.write(&data.overwrite_on(.., &rig.pool, &rig.b).unwrap(), 3);
        assert_eq!(data.stats().transfers, 0);
    });
}

#[test]
fn first_touch_is_zero_on_each_side_even_for_an_overwrite_that_writes_nothing() {
    on_sim(|rig| {
        let len = MIB + 3;
        let fresh = || {
            drop(rig.filled(len, 0xFF));
            Buffer::<u8>::zeroed(&rig.pool, len, &rig.a).unwrap().fill_bytes(0xFF).unwrap();
            Synced::<u8>::new(&rig.host, len).unwrap()
        };
        assert!(all(&fresh().read(..).unwrap(), 0));
        assert!(all(&fresh().overwrite(..).unwrap(), 0));
        let mut data = fresh();
        drop(data.overwrite_on(.., &rig.pool, &rig.a).unwrap());
        assert!(all(&data.read(..).unwrap(), 0));
        drop(data);

        let (data, _stall) = (fresh(), rig.sim.stall(&rig.a));
        rig.expect(&data.read_on(.., &rig.pool, &rig.a).unwrap(), 0);
        assert_eq!(data.stats().transfers, 0);
    });
}

#[test]
fn bookkeeping_stays_bounded_when_both_sides_hold_interleaved_changes() {
    on_sim(|rig| {
        let mut data = rig.filled(6000, 9);
        for at in (0..6000).step_by(3) {
            data.overwrite(at..=at).unwrap()[0] = 1;
            rig.write(&data.overwrite_on(at + 1..at + 2, &rig.pool, &rig.a).unwrap(), 2);
            assert!(data.stats().ranges <= 1030);
        }
        assert!(data.read(..).unwrap().chunks(3).all(|three| three == [1, 2, 9]));
    });
}

#[test]
fn devices_exchange_data_through_the_host() {
    on_sim(|rig| {
        let (other, mut data) = (Rig::new(1), Synced::<u8>::new(&rig.host, KIB).unwrap());
        rig.write(&data.overwrite_on(.., &rig.pool, &rig.a).unwrap(), 5);
        assert!(matches!(data.try_read_on(.., &other.pool, &other.a), Err(Error::WouldBlock(_))));
        other.expect(&data.read_on(.., &other.pool, &other.a).unwrap(), 5);
        assert_eq!(data.current(..).unwrap().devices.len(), 2);
        assert!(matches!(data.read_on(.., &rig.pool, &other.a), Err(Error::WrongDevice)));
        drop(data);
        other.finish();
    });
}

#[test]
fn a_prefetch_does_not_wait_and_leaves_nothing_to_copy() {
    on_sim(|rig| {
        let (mut data, stall) = (rig.filled(KIB, 1), rig.sim.stall(&rig.b));
        data.prefetch_to_device(.., &rig.pool, &rig.b).unwrap();
        let guard = data.write_on(.., &rig.pool, &rig.a).unwrap();
        rig.expect(&guard, 1);
        rig.write(&guard, 2);
        drop(guard);
        data.prefetch_to_host(.., &rig.b).unwrap();
        assert_eq!(data.stats().transfers, 2);
        drop(stall);
        assert!(all(&data.read(..).unwrap(), 2));
        assert_eq!(data.stats().transfers, 2);
    });
}

#[test]
fn odd_lengths_ranges_and_types_are_served_or_refused() {
    #[derive(Clone, Copy)]
    #[repr(C, align(4096))]
    struct Page([u8; 4096]);
    // SAFETY: plain bytes with no padding.
    unsafe impl bytemuck::Zeroable for Page {}
    // SAFETY: as above.
    unsafe impl bytemuck::Pod for Page {}

    on_sim(|rig| {
        assert!(matches!(Synced::<u64>::new(&rig.host, usize::MAX), Err(Error::TooLarge { .. })));
        assert!(Synced::<u8>::new(&rig.host, isize::MAX as usize).unwrap().read(..1).is_err());
        let data = Synced::<u32>::new(&rig.host, 4).unwrap();
        assert!(matches!(data.read(..5), Err(Error::InvalidArgument(_))));
        assert!(matches!(data.read(5..), Err(Error::InvalidArgument(_))));
        assert!(matches!(data.read(..=usize::MAX), Err(Error::InvalidArgument(_))));
        assert!(data.read(4..).unwrap().is_empty());
        assert_eq!(data.stats().host_bytes, 0);
        assert_eq!(Synced::<()>::new(&rig.host, 7).unwrap().write(..).unwrap().len(), 7);

        let (_first, pages) = (rig.filled(1, 1), Synced::<Page>::new(&rig.host, 2).unwrap());
        assert!(pages.read(..).unwrap().as_ptr().is_aligned() && all(&pages.read(..).unwrap()[1].0, 0));
        assert_eq!(pages.read_on(.., &rig.pool, &rig.a).unwrap().address() % 4096, 0);
    });
}

#[test]
fn a_host_side_made_before_any_device_goes_back_to_its_own_pool() {
    let plain = HostPool::plain(&Config::default()).unwrap();
    let mut data = Synced::<u8>::new(&plain, MIB).unwrap();
    data.write(..).unwrap().fill(4);
    assert_eq!(plain.stats().live_bytes, MIB as u64);
    on_sim(move |rig| {
        rig.expect(&data.read_on(.., &rig.pool, &rig.a).unwrap(), 4);
        data.synchronize().unwrap();
        drop(data);
        assert_eq!(rig.host.stats().allocations, 0);
    });
    plain.trim().unwrap();
    assert_eq!((plain.stats().live_bytes, plain.stats().held_bytes), (0, 0));
}

#[test]
fn a_pinned_host_side_that_outlives_its_device_pool_is_unpinned() {
    let Rig { sim, pool, host, a, b } = Rig::new(0);
    let mut data = Synced::<u8>::new(&host, MIB).unwrap();
    drop(data.overwrite_on(.., &pool, &a).unwrap());
    data.write(..).unwrap().fill(4);
    drop((pool, host, a, b));
    assert!(all(&data.read(..).unwrap(), 4) && sim.usage().pinned > 0);
    drop(data);
    assert_eq!((sim.faults(), sim.usage().pinned, sim.usage().memory), (vec![], 0, 0));
}
