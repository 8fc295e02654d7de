use super::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const LEN: usize = 600;

#[derive(Clone, Debug)]
enum Op {
    Take { list: usize, len: u64 },
    Give { pick: usize, list: usize, stamp: u64 },
    Carve { at: usize, len: usize },
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        (0..2usize, 1..150u64).prop_map(|(list, len)| Op::Take { list, len }),
        (0..99usize, 0..2usize, 0..3u64).prop_map(|(pick, list, stamp)| Op::Give { pick, list, stamp }),
        (0..LEN, 1..80usize).prop_map(|(at, len)| Op::Carve { at, len }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(300) })]

    /// The model has one cell per unit: its list and stamp, or `None` while in use.
    #[test]
    fn agrees_with_a_plain_array(ops in prop::collection::vec(op(), 0..120), shift in 0..50u32) {
        let unit = 1u64 << shift;
        let mut fit = Fit::default();
        let lists = [fit.add_list(Merge::Always), fit.add_list(Merge::SameStamp)];
        let whole = fit.add_range(0, LEN as u64 * unit);
        fit.give(whole, lists[0], 0);
        let mut model = vec![Some((lists[0], 0)); LEN];
        let cells = |span: Span| (span.start / unit) as usize..(span.end / unit) as usize;
        let mut used = Vec::new();
        for op in ops {
            match op {
                Op::Take { list, len } => match fit.take(lists[list], len * unit) {
                    Some((node, start)) => {
                        let span = fit.span(node);
                        prop_assert_eq!((span.start, span.len()), (start, len * unit));
                        prop_assert!(model[cells(span)].iter().all(|cell| cell.is_some_and(|c| c.0 == lists[list])));
                        model[cells(span)].fill(None);
                        used.push(node);
                    }
                    None => prop_assert!(fit.holes(lists[list], len * unit + len * unit / 32).next().is_none()),
                },
                Op::Give { pick, list, stamp } if !used.is_empty() => {
                    let node = used.swap_remove(pick % used.len());
                    model[cells(fit.span(node))].fill(Some((lists[list], stamp)));
                    fit.give(node, lists[list], stamp);
                }
                Op::Carve { at, len } if at + len <= LEN && model[at..at + len].iter().all(Option::is_some) => {
                    let first = fit.checked_spans()[0].node;
                    used.push(fit.carve(first, at as u64 * unit, (at + len) as u64 * unit));
                    model[at..at + len].fill(None);
                }
                _ => {}
            }
            let spans = fit.checked_spans();
            prop_assert_eq!(spans.iter().map(Span::len).sum::<u64>(), LEN as u64 * unit);
            for span in spans {
                for cell in &model[cells(span)] {
                    prop_assert_eq!(cell.map(|c| c.0), span.list);
                    prop_assert!(cell.is_none_or(|c| c.1 <= span.stamp), "a stamp went back");
                }
            }
        }
    }

    #[test]
    fn bins_follow_sizes(a in any::<u64>(), b in any::<u64>(), shift in 0..64u32) {
        let (a, b) = (a >> shift, b >> shift);
        prop_assert!(bin_of(a.min(b)) <= bin_of(a.max(b)));
    }
}

#[test]
fn adjacent_ranges_stay_apart() {
    let mut fit = Fit::default();
    let list = fit.add_list(Merge::Always);
    for start in [0, 100] {
        let range = fit.add_range(start, 100);
        fit.give(range, list, 0);
    }
    assert!(fit.take(list, 101).is_none());
    assert!(fit.take(list, 100).is_some());
}
