//! Debug mode's quarantine, and observers that come and go.

use super::{PAGE, explore, race};
use crate::backend::lock;
use crate::pool::engine::{Event, EventKind, Observer};
use crate::sync::{Arc, Mutex};
use std::collections::BTreeSet;

#[test]
fn the_quarantine_gives_way_to_requests_and_checks() {
    // With its guards, each block takes one page.
    const BYTES: u64 = PAGE - 1024;
    explore(&["debug=true,limit=4M"], |rig| {
        let check = || assert_eq!(rig.pool.check().unwrap(), []);
        race(&[&|| rig.churn(&[BYTES; 3], 1), &|| rig.churn(&[BYTES; 3], 2), &check]);
    });
}

/// The addresses that it takes to be live.
#[derive(Default)]
struct Ledger(Mutex<BTreeSet<u64>>);

impl Observer for Ledger {
    fn wants_sites(&self) -> bool {
        false
    }

    fn see(&self, event: &Event<'_>) {
        match event.kind {
            EventKind::Allocated => assert!(lock(&self.0).insert(event.address), "reused before its free was seen"),
            EventKind::Freed => assert!(lock(&self.0).remove(&event.address), "freed, but never seen"),
            EventKind::Refused(_) => panic!("refused"),
        }
    }
}

#[test]
fn an_observer_sees_whole_lives_and_every_later_request() {
    explore(&[""], |rig| {
        let stream = rig.stream();
        let churn = |byte| (0..3).for_each(|_| rig.free(rig.alloc(100, &stream, byte), &stream));
        let observe = || {
            let ledger = Arc::new(Ledger::default());
            rig.pool.observe(ledger.clone(), false).unwrap();
            let filled = rig.alloc(100, &stream, 1);
            assert!(lock(&ledger.0).contains(&filled.0.address()), "a request was missed");
        };
        race(&[&|| churn(2), &|| churn(3), &|| (0..2).for_each(|_| observe()), &observe]);
    });
}
