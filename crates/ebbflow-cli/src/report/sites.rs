//! Which call in a stack a user would look up.

use ebbflow::trace::{Frame, Trace};

const LIBRARY_FOLDERS: [&str; 9] = [
    "site-packages",
    "dist-packages",
    "/lib/python",
    "\\Lib\\",
    // A checkout of PyTorch.
    "torch/nn/",
    "torch/optim/",
    "torch/autograd/",
    "torch/utils/",
    "torch/_",
];
/// Functions that every C++ stack has: the stack walker, the allocator, the dispatcher and the thread's start.
const NATIVE_PLUMBING: [&str; 10] =
    ["torch::", "c10::", "c10d::", "at::", "std::", "pybind11::", "(anonymous namespace)::", "_", "?", "<"];
const THREAD_STARTS: [&str; 4] = ["start_thread", "clone", "clone3", "execute_native_thread_routine"];

fn is_library(frame: &Frame) -> bool {
    let in_folder = |folder: &&str| {
        let starts_a_name = |at: usize| !folder.starts_with("torch") || at == 0 || frame.file[..at].ends_with('/');
        frame.file.match_indices(folder).any(|(at, _)| starts_a_name(at))
    };
    LIBRARY_FOLDERS.iter().any(in_folder) || frame.file.starts_with("<frozen")
}

/// Inductor's cache can be anywhere, but files its code as `xy/cxy….py`.
pub fn is_generated(path: &str) -> bool {
    let mut parts = path.rsplit(['/', '\\']);
    let (file, folder) = (parts.next().unwrap_or(""), parts.next().unwrap_or(""));
    let is_hash = |stem: &str| stem.len() >= 32 && stem.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let is_filed = folder.len() == 2 && file.strip_prefix('c').is_some_and(|rest| rest.starts_with(folder));
    is_filed && file.strip_suffix(".py").is_some_and(is_hash)
        || path.contains("/torchinductor_")
        || path.starts_with("<eval_with_key>")
}

/// A C++ function's name without its result and arguments.
fn native_name(function: &str) -> &str {
    let name = function.strip_prefix("void ").or(function.strip_prefix("at::Tensor ")).unwrap_or(function);
    name.match_indices(['(', '<']).find(|&(at, _)| at > 0).map_or(name, |(at, _)| &name[..at])
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Site<'a> {
    /// The innermost call in the user's own code, and the innermost of all if that is another.
    Line { own: &'a Frame, via: Option<&'a Frame> },
    /// The call that led to a compiler's output.
    Compiled(Option<&'a Frame>),
    /// One of autograd's nodes.
    Backward(&'a str),
    /// A C++ function.
    Native(&'a str),
}

impl<'a> Site<'a> {
    pub fn of(trace: &'a Trace, origin: u32) -> Option<Self> {
        let stack = trace.origin(origin).stack;
        if stack.iter().any(|frame| frame.function.contains("::")) {
            return Self::of_native(&stack);
        }
        let own = stack.iter().position(|frame| !is_library(frame) && !is_generated(&frame.file));
        if stack.iter().take(own.unwrap_or(stack.len())).any(|frame| is_generated(&frame.file)) {
            return Some(Self::Compiled(own.map(|own| stack[own])));
        }
        let own = own.unwrap_or(0);
        Some(Self::Line { own: stack.get(own)?, via: (own > 0).then(|| stack[0]) })
    }

    fn of_native(stack: &[&'a Frame]) -> Option<Self> {
        let names = || stack.iter().map(|frame| native_name(&frame.function));
        let node = |name: &'a str| name.strip_prefix("torch::autograd::")?.strip_suffix("::apply")?.rsplit(':').next();
        let is_own = |name: &&str| {
            !name.is_empty()
                && !NATIVE_PLUMBING.iter().any(|start| name.starts_with(start))
                && !THREAD_STARTS.contains(name)
        };
        let operator = |name: &'a str| name.strip_prefix("at::_ops::")?.strip_suffix("::call");
        let is_in_engine = names().any(|name| name.starts_with("torch::autograd::Engine"));
        let backward = names().find_map(node).or(is_in_engine.then_some("autograd's engine")).map(Self::Backward);
        backward.or_else(|| names().find(is_own).or_else(|| names().filter_map(operator).next_back()).map(Self::Native))
    }

    pub fn name(self) -> String {
        let place = |frame: &Frame| format!("{}:{}", frame.file.rsplit(['/', '\\']).next().unwrap_or(""), frame.line);
        match self {
            Self::Line { own, via: Some(via) } => format!("{} via {} ({})", place(own), via.function, place(via)),
            Self::Line { own, .. } if ["<module>", ""].contains(&&*own.function) => place(own),
            Self::Line { own, .. } => format!("{} in {}", place(own), own.function),
            Self::Compiled(Some(own)) => format!("{} via compiled code", place(own)),
            Self::Compiled(None) => "compiled code".into(),
            Self::Backward(node) => format!("the backward pass, in {node}"),
            Self::Native(function) => function.into(),
        }
    }
}
