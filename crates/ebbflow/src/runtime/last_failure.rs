//! Each default pool's last refusal, kept so that a front can explain the program's death.

use super::gpus::Gpu;
use crate::sync::{Arc, SpinLock};
use crate::{Hook, OutOfMemory, Pool, Verdict};

pub(super) struct LastFailure {
    account: Arc<SpinLock<Option<Arc<OutOfMemory>>>>,
    _hook: Hook,
}

impl LastFailure {
    pub fn of(pool: &Pool) -> Self {
        let account = Arc::new(SpinLock::new(None));
        let kept = account.clone();
        let hook = pool.on_out_of_memory(move |failure| {
            let failure = Arc::new(failure.clone());
            let _earlier = kept.lock().replace(failure);
            Verdict::Pass
        });
        Self { account, _hook: hook }
    }
}

impl Gpu {
    /// The account of the last request that was about to fail, and the most that the pool could have held then. Does
    /// not block.
    pub fn last_failure(&self) -> Option<(Arc<OutOfMemory>, u64)> {
        let account = self.last_failure.account.lock().clone()?;
        let ceiling = account.ceiling();
        Some((account, ceiling))
    }
}
