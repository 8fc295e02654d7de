//! Giving physical memory back to the driver for a while.
