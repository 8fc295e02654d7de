//! Fences as futures.

use crate::rig::on_sim;
use ebbflow::sim::Failure;
use ebbflow::{Fence, FenceFuture, Result, Stream};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Wake, Waker};

struct Signal(Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// Polls with a new waker, whose wakes arrive at the receiver.
fn poll(future: &mut FenceFuture) -> (Poll<Result<()>>, Receiver<()>) {
    let (sender, woken) = channel();
    (Pin::new(future).poll(&mut Context::from_waker(&Waker::from(Arc::new(Signal(sender))))), woken)
}

fn after_work(stream: &Stream) -> Fence {
    stream.run_on_host(|| {}).unwrap();
    stream.fence().unwrap()
}

#[test]
fn a_slow_fence_does_not_delay_another_and_the_latest_waker_is_woken() {
    on_sim(|rig| {
        let stall = rig.sim.stall(&rig.a);
        let [mut slow, mut quick] = [&rig.a, &rig.b].map(|stream| after_work(stream).into_future());
        assert!(poll(&mut slow).0.is_pending());
        let [(first, slow_woken), (second, quick_woken)] = [&mut slow, &mut quick].map(poll);
        assert!(first.is_pending() && second.is_pending());

        rig.sim.run_all();
        quick_woken.recv().unwrap();
        assert!(matches!(poll(&mut quick).0, Poll::Ready(Ok(()))));
        assert!(slow_woken.try_recv().is_err());

        drop(stall);
        rig.sim.run_all();
        slow_woken.recv().unwrap();
        assert!(matches!(poll(&mut slow).0, Poll::Ready(Ok(()))));
    });
}

#[test]
fn a_dropped_future_lets_go_of_its_waker() {
    on_sim(|rig| {
        let (state, woken) = poll(&mut after_work(&rig.a).into_future());
        assert!(state.is_pending() && woken.recv().is_err());
    });
}

#[test]
fn a_lost_device_ends_the_wait_with_an_error() {
    on_sim(|_| {
        let rig = crate::rig::Rig::new(1);
        let mut future = after_work(&rig.a).into_future();
        let (_, woken) = poll(&mut future);
        rig.sim.fail_after(None, 0, Failure::Lost);
        woken.recv().unwrap();
        assert!(matches!(poll(&mut future).0, Poll::Ready(Err(_))));
    });
}
