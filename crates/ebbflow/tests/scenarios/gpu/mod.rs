//! What only a real driver can show.

mod capture;
mod contexts;
mod driver;
mod memory;
mod process;
mod sleep;
mod streams;
mod transfers;
