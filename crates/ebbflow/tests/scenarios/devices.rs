//! Devices that lack something, or refuse what they advertise.

use crate::rig::*;
use ebbflow::sim::SimConfig;
use ebbflow::{Error, Mode, Pool};

fn serves(adjust: impl FnOnce(&mut SimConfig), bytes: u64, mode: Mode) {
    on_sim_with(adjust, move |sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let blocks = [1, 2].map(|byte| (filled(sim, &pool, bytes / u64::from(byte * byte), &stream, byte), byte));
        blocks.iter().for_each(|(block, byte)| expect(sim, &stream, block, *byte));
        assert_eq!(pool.mode(), mode);
    });
}

#[test]
fn a_device_that_refuses_large_reservations_gets_smaller_ones() {
    for bytes in [64 * MIB, 7 * GIB, 20 * GIB] {
        serves(|config| (config.memory, config.largest_reservation) = (80 * GIB, 8 * GIB), bytes, Mode::Pages);
    }
}

#[test]
fn a_device_with_no_addresses_to_reserve_gets_plain_allocations() {
    serves(|config| config.address_space = 0, 64 * MIB, Mode::Pages);
}

#[test]
fn a_device_that_cannot_map_pages_gets_chunks() {
    serves(|config| config.page_size = None, 64 * MIB, Mode::Chunks);
    let sim = sim_with(|config| config.page_size = None);
    assert!(matches!(Pool::with_config(sim.device(), &"mode=pages".parse().unwrap()), Err(Error::Unsupported(_))));
}

#[test]
fn a_device_that_refuses_the_rdma_it_advertises_gets_plainer_pages() {
    serves(|config| config.refuses_rdma = true, 64 * MIB, Mode::Pages);
}

#[test]
fn one_block_can_take_most_of_a_large_device() {
    serves(|config| config.memory = 128 * GIB, 100 * GIB, Mode::Pages);
}

#[test]
fn address_space_does_not_grow_with_the_number_of_streams() {
    on_sim_with(
        |config| config.memory = 128 * GIB,
        |sim| {
            let (pool, streams) = (pool(sim.device(), ""), streams::<256>(sim.device()));
            let _blocks =
                streams.each_ref().map(|stream| [KIB, 64 * MIB].map(|len| filled(sim, &pool, len, stream, 1)));
            assert!(sim.usage().addresses < 2 * 128 * GIB);
            assert_eq!(pool.stats().address_bytes, sim.usage().addresses);
        },
    );
}

#[test]
fn a_stream_of_another_device_is_refused() {
    on_sim(|sim| {
        let other = sim_with(|config| config.ordinal = 1);
        let (pool, [own], [foreign]) = (pool(sim.device(), ""), streams(sim.device()), streams(other.device()));
        let mut block = pool.alloc(MIB, &own).unwrap();
        assert!(matches!(pool.alloc(MIB, &foreign), Err(Error::WrongDevice)));
        assert!(matches!(own.wait_for(&foreign.fence().unwrap()), Err(Error::WrongDevice)));
        assert!(matches!(block.mark_used_on(&foreign), Err(Error::WrongDevice)));
        assert!(matches!(block.free_on(&foreign), Err(Error::WrongDevice)));
        assert_eq!(pool.stats().live_bytes, 0);
    });
}
