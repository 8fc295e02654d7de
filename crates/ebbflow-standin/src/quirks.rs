//! Ways in which some machines' drivers differ from what they advertise, or from a data-centre card's.

use std::sync::OnceLock;

#[derive(Clone, Copy, PartialEq)]
pub enum Quirk {
    NoContextFence,
    RdmaAccessRefused,
    RdmaMapRefused,
    PagesRefused,
    PageAccessRefused,
    Integrated,
    NoHostRegister,
    HostRegisterRefused,
    NoNumaNode,
    HostPagesRefused,
}

const NAMES: [(&str, Quirk); 10] = [
    ("no_context_fence", Quirk::NoContextFence),
    ("rdma_access_refused", Quirk::RdmaAccessRefused),
    ("rdma_map_refused", Quirk::RdmaMapRefused),
    ("pages_refused", Quirk::PagesRefused),
    ("page_access_refused", Quirk::PageAccessRefused),
    ("integrated", Quirk::Integrated),
    ("no_host_register", Quirk::NoHostRegister),
    ("host_register_refused", Quirk::HostRegisterRefused),
    ("no_numa_node", Quirk::NoNumaNode),
    ("host_pages_refused", Quirk::HostPagesRefused),
];

/// Set by `cuInit`.
pub static CHOSEN: OnceLock<Vec<Quirk>> = OnceLock::new();

/// Reads names with commas between them.
pub fn parse(text: &str) -> Option<Vec<Quirk>> {
    let named = |wanted| NAMES.iter().find(|(name, _)| *name == wanted).map(|&(_, quirk)| quirk);
    text.split(',').filter(|name| !name.is_empty()).map(named).collect()
}

impl Quirk {
    pub fn is_on(self) -> bool {
        CHOSEN.get().is_some_and(|chosen| chosen.contains(&self))
    }
}
