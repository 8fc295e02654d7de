//! Driver calls that fail where cudarc's traits cannot say so.

use crate::rig::*;
use libloading::Library;

#[test]
#[ignore = "needs the stand-in driver"]
fn a_loan_stays_ordered_whichever_call_fails_on_the_stand_in() {
    let folder = std::env::var("EBBFLOW_STANDIN").expect("run this through scripts/test-standin");
    // SAFETY: the stand-in has no initialisers, and these are its functions' signatures.
    let (_library, fail, cancel) = unsafe {
        let library = Library::new(format!("{folder}/libcuda.so.1")).unwrap();
        let fail = *library.get::<extern "C" fn(u64, i32)>("ebbflow_standin_fail").unwrap();
        let cancel = *library.get::<extern "C" fn() -> i32>("ebbflow_standin_cancel_failure").unwrap();
        (library, fail, cancel)
    };
    let rig = Rig::new("");
    let other = rig.context.new_stream().unwrap();
    for skip in 0.. {
        let (source, mut target) = (rig.filled(100, 1), rig.filled(100, 0));
        fail(skip, 999);
        let copied = copy(&other, &mut target, &source);
        let was_reached = cancel() == 0;
        drop(source);
        assert!(holds(&rig.filled(100, 2), 2) && holds(&target, copied.is_ok().into()), "call {skip}");
        if !was_reached {
            assert!(skip > 20 && copied.is_ok());
            break;
        }
    }
    rig.finish();
}
