//! A wrong guess, another stream, a graph or a failing driver costs time, and never a byte.

use crate::framework::{Framework, Op, Tensor};
use crate::programs::*;
use crate::{with, with_device};
use ebbflow::Error;
use ebbflow::runtime::Recall;
use ebbflow::sim::{Failure, SimConfig};

const SMALL_CARD: &str = "limit=128MiB,overflow=1GiB";

/// Twice what fits, each of which has moved.
fn churned(framework: &mut Framework) -> Vec<Tensor> {
    let weights = load(framework, 16, WEIGHT);
    repeat(framework, 4, |it| infer(it, &weights, 0.0));
    assert!(framework.offloader.stats().fetched > 16 * WEIGHT);
    weights
}

/// Has everything leave that can.
fn press(framework: &mut Framework) {
    repeat(framework, 2, |it| drop(load(it, 12, WEIGHT)));
}

fn addresses(tensors: &[Tensor]) -> Vec<u64> {
    tensors.iter().map(Tensor::address).collect()
}

#[test]
fn what_was_kept_or_written_unseen_stays_put() {
    with(SMALL_CARD, |framework| {
        let weights = churned(framework);
        weights[..4].iter().for_each(Tensor::keep);
        weights[4..8].iter().for_each(|weight| weight.write_unseen(framework.sim, 0));
        let before = addresses(&weights);
        press(framework);
        repeat(framework, 3, |it| infer(it, &weights, 0.0));
        assert_eq!(addresses(&weights)[..8], before[..8]);
        assert_ne!(addresses(&weights)[8..], before[8..]);
    });
}

#[test]
fn what_a_graph_may_have_captured_stays_put_until_the_graph_is_gone() {
    with(SMALL_CARD, |framework| {
        let (weights, arena) = (churned(framework), framework.pool.arena().unwrap());
        drop(arena.begin_capture(None).unwrap());
        let before = addresses(&weights);
        repeat(framework, 3, |it| infer(it, &weights, 0.0));
        press(framework);
        assert_eq!(addresses(&weights), before);
        drop(arena);
        repeat(framework, 3, |it| infer(it, &weights, 0.0));
        assert_ne!(addresses(&weights), before);
    });
}

#[test]
fn what_is_about_to_be_kept_comes_back_only_if_everything_fits() {
    with(SMALL_CARD, |framework| {
        let mut weights = churned(framework);
        press(framework);
        framework.offloader.recall(Recall::All);
        assert!(weights.iter().filter(|weight| weight.is_away()).count() > 8);
        weights.retain(Tensor::is_away);
        weights.truncate(7);
        framework.offloader.recall(Recall::All);
        assert!(!weights.iter().any(Tensor::is_away));
        let other = Framework::stream(framework.sim);
        weights.iter().for_each(|weight| weight.read_unseen(framework.sim, Some(&other)));
        other.synchronize().unwrap();
    });
}

#[test]
fn what_has_to_be_on_the_device_comes_back_at_the_cost_of_others() {
    with(SMALL_CARD, |framework| {
        let weights = churned(framework);
        let away = weights.iter().find(|weight| weight.is_away()).unwrap();
        framework.offloader.recall(Recall::MakingRoom(away.id().unwrap()));
        assert!(!away.is_away());
    });
}

#[test]
fn a_recall_does_not_wait_for_ever_for_a_stalled_stream() {
    with(SMALL_CARD, |framework| {
        let (weights, other) = (churned(framework), Framework::stream(framework.sim));
        let (away, stall) = (weights.iter().find(|weight| weight.is_away()).unwrap(), framework.sim.stall(&other));
        framework.run(Op { name: "sum", reads: &[away], stream: Some(&other), is_opaque: true, ..Op::default() });
        framework.offloader.recall(Recall::MakingRoom(away.id().unwrap()));
        assert!(away.is_away());
        drop(stall);
    });
}

#[test]
fn unseen_work_on_another_known_stream_finds_a_move_done() {
    with(SMALL_CARD, |framework| {
        let (weights, other) = (churned(framework), Framework::stream(framework.sim));
        framework.finish_step();
        for weight in &weights {
            framework.run(Op { name: "sum", reads: &[weight], ..Op::default() });
        }
        for _ in 0..2 {
            framework.run(Op { name: "small", stream: Some(&other), ..Op::default() });
            infer(framework, &weights, 0.0);
            weights.iter().for_each(|weight| weight.read_unseen(framework.sim, Some(&other)));
            other.synchronize().unwrap();
        }
    });
}

#[test]
fn once_it_has_stood_down_any_stream_may_use_what_came_back() {
    with(SMALL_CARD, |framework| {
        let (mut weights, other) = (churned(framework), Framework::stream(framework.sim));
        press(framework);
        weights.truncate(4);
        framework.finish_step();
        assert!(weights.iter().all(Tensor::is_away));
        while framework.offloader.is_armed() {
            framework.run(Op { name: "small", ..Op::default() });
        }
        weights.iter().for_each(|weight| weight.read_unseen(framework.sim, Some(&other)));
        other.synchronize().unwrap();
    });
}

#[test]
fn a_stalled_stream_keeps_what_it_reads_and_does_not_block_the_host() {
    with(SMALL_CARD, |framework| {
        let (weights, other) = (churned(framework), Framework::stream(framework.sim));
        let stall = framework.sim.stall(&other);
        framework.run(Op { name: "sum", reads: &[&weights[15]], stream: Some(&other), ..Op::default() });
        let (address, before) = (weights[15].address(), framework.offloader.stats().fetched);
        (0..2).for_each(|_| infer(framework, &weights[..15], 0.0));
        assert!(framework.offloader.stats().fetched > before && weights[15].address() == address);
        drop(stall);
        framework.sim.device().synchronize().unwrap();
        press(framework);
        assert!(weights[15].is_away());
    });
}

/// As `x = layer(x)` does on a side stream. The program allocates nothing on the first before it has joined them.
#[test]
fn no_move_lands_on_what_was_freed_under_another_streams_work() {
    for is_borrowed in [false, true] {
        with(SMALL_CARD, |framework| {
            let (weights, kept) = (churned(framework), Framework::stream(framework.sim));
            // SAFETY: the stream outlives this.
            let borrowed = unsafe { ebbflow::Stream::borrow(framework.sim.device(), kept.raw()) };
            let side = if is_borrowed { &borrowed } else { &kept };
            let input = framework.make("input", 0.0, &[], 3 * WEIGHT);
            side.wait_for(&framework.stream.fence().unwrap()).unwrap();
            framework.run(Op { name: "sum", reads: &[&input], stream: Some(side), ..Op::default() });
            drop(input);
            let (away, before) = (weights.iter().find(|it| it.is_away()).unwrap(), framework.offloader.stats().fetched);
            framework.run(Op { name: "sum", reads: &[away], stream: Some(side), ..Op::default() });
            assert!(framework.offloader.stats().fetched > before);
            framework.stream.wait_for(&side.fence().unwrap()).unwrap();
            framework.finish_step();
        });
    }
}

/// A program that has waited, and has freed nothing since, may give new memory to any stream.
#[test]
fn what_a_move_frees_is_idle_for_streams_known_and_new() {
    for is_known in [false, true] {
        with(SMALL_CARD, |framework| {
            let (weights, side) = (churned(framework), Framework::stream(framework.sim));
            is_known.then(|| framework.offloader.notice_stream(&side));
            press(framework);
            // They leave with no transfer, since the host has kept its copies.
            let clean: Vec<&Tensor> = weights[..6].iter().collect();
            for name in ["fetch", "read"] {
                framework.sim.device().synchronize().unwrap();
                framework.run(Op { name, reads: &clean, ..Op::default() });
            }
            let new = framework.run(Op { name: "empty", makes: &[6 * WEIGHT], is_blank: true, ..Op::default() });
            framework.run(Op { name: "fill", writes: &[&new[0]], stream: Some(&side), ..Op::default() });
            side.synchronize().unwrap();
        });
    }
}

#[test]
fn nothing_moves_until_the_work_from_before_the_arming_is_done() {
    with(SMALL_CARD, |framework| {
        let (input, side) = (load(framework, 1, 3 * WEIGHT), Framework::stream(framework.sim));
        framework.finish_step();
        let stall = framework.sim.stall(&side);
        input[0].read_unseen(framework.sim, Some(&side));
        let weights = load(framework, 16, WEIGHT);
        drop(input);
        for weight in &weights {
            framework.run(Op { name: "sum", reads: &[weight], ..Op::default() });
        }
        assert!(framework.offloader.is_armed() && framework.offloader.stats().fetched == 0);
        drop(stall);
        side.synchronize().unwrap();
        assert!(repeat(framework, 3, |it| infer(it, &weights, 0.0)).fetched > 0);
    });
}

#[test]
fn what_only_code_within_an_operation_has_read_counts_as_written() {
    with(SMALL_CARD, |framework| {
        let weights = churned(framework);
        let clean = repeat(framework, 2, |it| infer(it, &weights, 0.0)).written_back;
        let within = |it: &mut Framework| {
            weights.iter().for_each(|weight| drop(it.run(Op { name: "hooked", within: &[weight], ..Op::default() })));
        };
        assert!(clean == 0 && repeat(framework, 3, within).written_back > 0);
    });
}

#[test]
fn second_copies_never_cause_a_refusal_and_a_trim_frees_them() {
    with("limit=128MiB,overflow=256MiB", |framework| {
        let weights = churned(framework);
        let rest = framework.run(Op { makes: &[WEIGHT; 7], is_opaque: true, ..Op::default() });
        let refused = framework.try_run(Op { makes: &[2 * WEIGHT], ..Op::default() });
        assert!(matches!(refused, Err(Error::OutOfMemory(_))));
        drop(rest);
        repeat(framework, 3, |it| infer(it, &weights, 0.0));
        framework.pool.trim().unwrap();
        let stats = framework.pool.stats();
        assert_eq!(stats.live_bytes, 16 * WEIGHT);
        assert!(stats.overflow_held_bytes <= stats.overflow_bytes + WEIGHT, "{stats:?}");
    });
}

#[test]
fn second_copies_make_way_on_a_full_host_for_what_has_to_leave() {
    with("limit=128MiB,overflow=224MiB", |framework| {
        let (extra, weights) = (load(framework, 2, WEIGHT), churned(framework));
        assert_eq!(framework.pool.stats().overflow_held_bytes, 224 * MIB);
        repeat(framework, 4, |it| infer(it, &extra, 0.0));
        assert!(!extra.iter().any(Tensor::is_away));
        repeat(framework, 4, |it| infer(it, &weights, 0.0));
        let used_away = framework.used_away;
        repeat(framework, 2, |it| infer(it, &weights, 0.0));
        assert!(extra.iter().all(Tensor::is_away) && framework.used_away == used_away);
    });
}

#[test]
fn any_driver_call_may_fail() {
    for skip in (0..600).step_by(3) {
        with(SMALL_CARD, |framework| {
            let weights = churned(framework);
            framework.sim.fail_after(None, skip, Failure::Error);
            for weight in weights.iter().cycle().take(48) {
                let _ = framework.try_run(Op { name: "step", writes: &[weight], makes: &[4 * MIB], ..Op::default() });
            }
            assert!(!framework.sim.cancel_failure());
            repeat(framework, 1, |it| infer(it, &weights, 0.0));
        });
    }
}

/// Repeats a random step with random changes, on three streams, with unseen accesses, trims and new limits.
fn random_program(framework: &mut Framework, seed: u64) {
    let streams = [framework.stream.clone(), Framework::stream(framework.sim), Framework::stream(framework.sim)];
    let (mut chance, mut slots) = (fastrand::Rng::with_seed(seed), load(framework, 24, 8 * MIB));
    for _ in 0..6 {
        let mut script = fastrand::Rng::with_seed(seed);
        for _ in 0..60 {
            let mut dice = if chance.u8(..24) == 0 { chance.fork() } else { script.fork() };
            let (read, target, on) = (dice.usize(..24), dice.usize(..24), dice.usize(..30).saturating_sub(27));
            // The program orders its own work, and knows nothing of the moves.
            if on != 0 {
                streams[on].wait_for(&streams[0].fence().unwrap()).unwrap();
            }
            let (name, stream) = (["a", "b", "c"][dice.usize(..3)], Some(&streams[on]));
            let op = Op { name, reads: &[&slots[read]], stream, is_opaque: dice.u8(..16) == 0, ..Op::default() };
            match dice.u8(..if on == 0 { 64 } else { 24 }) {
                0..24 => drop(framework.run(Op { writes: &[&slots[target]], ..op })),
                24..58 => slots[target] = framework.run(Op { makes: &[dice.u64(MIB / 2..20 * MIB)], ..op }).remove(0),
                58 | 59 => slots[read].read_unseen(framework.sim, None),
                60 => slots[target].write_unseen(framework.sim, dice.u8(..)),
                61 => slots[target].keep(),
                62 => drop(framework.pool.trim().unwrap()),
                _ => framework.pool.set_limit(Some(ebbflow::Amount::Bytes(dice.u64(96..160) * MIB))).unwrap(),
            }
            if on != 0 {
                streams[0].wait_for(&streams[on].fence().unwrap()).unwrap();
            }
            if chance.u8(..16) == 0 {
                streams[chance.usize(..3)].synchronize().unwrap();
            }
        }
    }
    assert!(framework.offloader.stats().fetched > 0);
}

#[test]
fn random_programs_lose_no_byte() {
    for seed in 0..60 {
        let mut device = SimConfig::default();
        device.has_fence_on_all_streams = seed % 4 != 0;
        with_device(device, SMALL_CARD, |framework| random_program(framework, seed));
    }
}
