//! Counted references that C holds as opaque pointers.

use crate::status::{invalid, run};
use ebbflow::{Error, Result};
use ebbflow_base::process;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

/// A value, and the process that made it.
pub struct Object<T> {
    generation: u32,
    value: T,
}

pub type Shared<T> = Arc<Object<T>>;

impl<T> Object<T> {
    pub fn new(value: T) -> Shared<T> {
        Arc::new(Self { generation: process::watch_forks(), value })
    }

    /// If so, a thread that no longer exists may hold any of its locks.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation != process::generation()
    }
}

impl<T> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

/// Null, or a reference that the caller has not yet released.
#[repr(transparent)]
pub struct Handle<T>(*const Object<T>);

impl<T> Default for Handle<T> {
    fn default() -> Self {
        Self(std::ptr::null())
    }
}

impl<T> From<Shared<T>> for Handle<T> {
    fn from(object: Shared<T>) -> Self {
        Self(Arc::into_raw(object))
    }
}

impl<T> Handle<T> {
    pub fn new(value: T) -> Self {
        Object::new(value).into()
    }

    #[inline(always)]
    pub fn get(&self) -> Result<&T> {
        // SAFETY: the caller holds a reference throughout the call.
        match unsafe { self.0.as_ref() } {
            None => Err(invalid("a handle is null")),
            Some(object) if object.is_inherited() => Err(Error::Forked),
            Some(object) => Ok(object),
        }
    }

    /// One more reference.
    pub fn share(&self) -> Result<Shared<T>> {
        self.get()?;
        // SAFETY: it came from `into_raw`, and the caller's reference is left as it is.
        Ok(Arc::clone(&ManuallyDrop::new(unsafe { Arc::from_raw(self.0) })))
    }

    pub fn retain(self) {
        std::mem::forget(self.share().ok());
    }

    /// Drops the caller's reference. A forked child leaves the parent's objects alone.
    pub fn release(self) {
        run(|| {
            if self.get().is_ok() {
                // SAFETY: it came from `into_raw`, and the caller gives it up.
                drop(unsafe { Arc::from_raw(self.0) });
            }
            Ok(())
        });
    }
}

/// The one object for each key, so that handles to the same thing are equal. It has no lock that a forked child could
/// find held, and its objects are never dropped.
pub struct Canonical<K, T>(OnceLock<Box<(K, Shared<T>, Self)>>);

impl<K: Copy + PartialEq, T> Canonical<K, T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn handle(&self, key: K, make: impl Fn() -> T) -> Handle<T> {
        let (other, object, rest) = &**self.0.get().unwrap_or_else(|| {
            let new = Box::new((key, Object::new(make()), Self::new()));
            self.0.get_or_init(|| new)
        });
        if *other == key { object.clone().into() } else { rest.handle(key, make) }
    }
}
