//! What a program was doing when it allocated, as its stack shows.

use super::sites::{self, Site};
use ebbflow::trace::{Event, Trace};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Making, loading or moving a model.
    Loading,
    Forward,
    Loss,
    Caching,
    Backward,
    /// An optimizer's step.
    Stepping,
    /// Making or loading an optimizer's state.
    MakingState,
    Other,
    /// There is no stack.
    Unknown,
}

const LOADING_FILES: [&str; 5] = [
    "torch/serialization.py",
    "safetensors/",
    "model_loading",
    "accelerate/utils/modeling.py",
    "torch/nn/parameter.py",
];
const LOADING_FUNCTIONS: [&str; 5] =
    ["from_pretrained", "load_state_dict", "load_model", "load_weights", "create_weights"];
const LOSS_FILES: [&str; 3] = ["nn/modules/loss.py", "loss_utils.py", "logits_process.py"];
const LOSS_FUNCTIONS: [&str; 3] = ["cross_entropy", "nll_loss", "compute_logits"];

fn is_backward(file: &str, function: &str) -> bool {
    function == "backward"
        || file.contains("torch/") && function.contains("backward")
        || file.ends_with("utils/checkpoint.py") && ["recompute_fn", "unpack_hook"].contains(&function)
}

pub fn is_forward(function: &str) -> bool {
    ["forward", "_call_impl", "_wrapped_call_impl"].contains(&function)
}

fn role_of_call(file: &str, function: &str) -> Option<Role> {
    let in_any = |parts: &[&str]| parts.iter().any(|part| file.contains(part));
    let is_optimizer = file.contains("optim/") || file.contains("/optimizers/") || file.ends_with("/optimization.py");
    Some(match function {
        "_init_group" | "init_state" | "load_state_dict" | "__init__" if is_optimizer => Role::MakingState,
        _ if is_optimizer => Role::Stepping,
        "_apply" if in_any(&["nn/modules/"]) => Role::Loading,
        _ if in_any(&["cache_utils.py"]) || function.contains("kv_cache") => Role::Caching,
        "__init__" if in_any(&["nn/modules/", "model"]) => Role::Loading,
        _ if in_any(&LOADING_FILES) || LOADING_FUNCTIONS.contains(&function) => Role::Loading,
        _ if in_any(&LOSS_FILES) || LOSS_FUNCTIONS.contains(&function) => Role::Loss,
        _ if is_forward(function) => Role::Forward,
        _ => return None,
    })
}

impl Role {
    /// From the file and function of each call, innermost first.
    pub fn of_calls(calls: &[(&str, &str)]) -> Self {
        let calls = || calls.iter().map(|&(file, function)| (file.replace('\\', "/"), function));
        // A recomputed forward pass is inside the backward one. Otherwise the innermost call knows best.
        if calls().any(|(file, function)| is_backward(&file, function)) {
            return Self::Backward;
        }
        let is_compiled = || calls().any(|(file, _)| sites::is_generated(&file));
        let known = calls().find_map(|(file, function)| role_of_call(&file, function));
        known.unwrap_or_else(|| if is_compiled() { Self::Forward } else { Self::Other })
    }
}

fn role_of(trace: &Trace, origin: u32) -> Role {
    let stack = trace.origin(origin).stack;
    match Site::of(trace, origin) {
        None => Role::Unknown,
        Some(Site::Backward(_)) => Role::Backward,
        Some(_) => Role::of_calls(&Vec::from_iter(stack.iter().map(|frame| (&*frame.file, &*frame.function)))),
    }
}

/// The role of each origin that the trace uses.
pub struct Roles {
    by_origin: Vec<Option<Role>>,
    /// Whether the history has a model's passes in it.
    pub has_passes: bool,
    inherited: usize,
}

impl Roles {
    pub fn of(trace: &Trace) -> Self {
        let (inherited, refusals) = (trace.context().inherited, &trace.context().refusals);
        let mut roles = Self { by_origin: Vec::new(), has_passes: false, inherited };
        let failed = refusals.iter().map(|refusal| (refusal.moment, refusal.origin));
        for (moment, origin) in allocations(trace).map(|(born, origin, _)| (born, origin)).chain(failed) {
            roles.by_origin.resize(roles.by_origin.len().max(origin as usize + 1), None);
            let role = *roles.by_origin[origin as usize].get_or_insert_with(|| role_of(trace, origin));
            roles.has_passes |= moment >= inherited && matches!(role, Role::Forward | Role::Backward);
        }
        roles
    }

    pub fn at(&self, moment: usize, origin: u32) -> Role {
        match self.by_origin.get(origin as usize).copied().flatten().unwrap_or(Role::Unknown) {
            // Autograd's threads run no Python, and so have no stack.
            Role::Unknown if self.has_passes && moment >= self.inherited => Role::Backward,
            role => role,
        }
    }
}

/// The index, origin and bytes of each allocation.
pub fn allocations(trace: &Trace) -> impl DoubleEndedIterator<Item = (usize, u32, u64)> {
    trace.events().iter().enumerate().filter_map(|(born, event)| match *event {
        Event::Alloc { origin, bytes, .. } => Some((born, origin, bytes)),
        _ => None,
    })
}
