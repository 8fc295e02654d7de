//! Rust's usual types, with C's layout. What owns memory carries the function that frees it.

use std::any::Any;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// An `Option`.
#[repr(C, u8)]
#[derive(Clone, Copy)]
pub enum Maybe<T> {
    /// No value.
    None,
    /// A value.
    Some(T),
}

impl<T> From<Option<T>> for Maybe<T> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::None, Self::Some)
    }
}

impl<T> Maybe<T> {
    /// As an `Option`.
    pub fn get(self) -> Option<T> {
        if let Self::Some(value) = self { Some(value) } else { None }
    }
}

/// A `&[T]`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Slice<'a, T> {
    start: *const T,
    len: usize,
    lender: PhantomData<&'a [T]>,
}

// SAFETY: it is a shared reference.
unsafe impl<T: Sync> Send for Slice<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Slice<'_, T> {}

impl<'a, T> From<&'a [T]> for Slice<'a, T> {
    fn from(values: &'a [T]) -> Self {
        Self { start: values.as_ptr(), len: values.len(), lender: PhantomData }
    }
}

impl<'a, T> Slice<'a, T> {
    /// As a slice.
    pub fn get(self) -> &'a [T] {
        // SAFETY: it was made from one.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

/// A `&str`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Str<'a>(Slice<'a, u8>);

impl<'a> From<&'a str> for Str<'a> {
    fn from(text: &'a str) -> Self {
        Self(text.as_bytes().into())
    }
}

impl<'a> Str<'a> {
    /// As a `&str`.
    pub fn get(self) -> &'a str {
        str::from_utf8(self.0.get()).unwrap_or_default()
    }
}

/// A `Box<[T]>`.
#[repr(C)]
pub struct List<T> {
    start: *mut T,
    len: usize,
    free: unsafe extern "C" fn(*mut T, usize),
}

// SAFETY: it owns its values.
unsafe impl<T: Send> Send for List<T> {}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        unsafe extern "C" fn free<T>(start: *mut T, len: usize) {
            // SAFETY: these are the parts of the box below.
            drop(unsafe { Box::from_raw(std::ptr::slice_from_raw_parts_mut(start, len)) });
        }
        let values = Box::into_raw(values.into_iter().collect::<Box<[T]>>());
        Self { start: values.cast(), len: values.len(), free }
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: it owns that many.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T> Drop for List<T> {
    fn drop(&mut self) {
        // SAFETY: each list is freed once, by the side that made it.
        unsafe { (self.free)(self.start, self.len) }
    }
}

/// A `String`.
#[repr(transparent)]
pub struct Text(List<u8>);

impl<T: ToString> From<&T> for Text {
    fn from(value: &T) -> Self {
        Self(value.to_string().bytes().collect())
    }
}

impl Text {
    /// As a `String`.
    pub fn get(&self) -> String {
        String::from_utf8_lossy(&self.0).into_owned()
    }
}

type Value = Box<dyn Any + Send + Sync>;

/// A value of libebbflow's, which a front holds and cannot look into. Dropping it can block the host.
#[repr(C)]
pub struct Object {
    value: *mut c_void,
    free: unsafe extern "C" fn(*mut c_void),
}

// SAFETY: it owns a `Value`.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Object {
    /// For libebbflow.
    pub fn new(value: impl Any + Send + Sync) -> Self {
        unsafe extern "C" fn free(value: *mut c_void) {
            // SAFETY: it is the box below. A panic has been printed, and can go no further.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(value.cast::<Value>()) })));
        }
        Self { value: Box::into_raw(Box::<Value>::new(Box::new(value))).cast(), free }
    }

    /// The value, if it is a `T`.
    ///
    /// # Safety
    /// The caller is the shared object that made it.
    pub unsafe fn get<T: Any>(&self) -> Option<&T> {
        // SAFETY: the same compiler then laid it out.
        unsafe { &*self.value.cast::<Value>() }.downcast_ref()
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: each object is freed once, by the side that made it.
        unsafe { (self.free)(self.value) }
    }
}

/// What a front tells errors apart by.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The request does not fit.
    OutOfMemory,
    /// An argument or a setting makes no sense.
    BadValue,
    /// Anything else.
    Other,
}

/// Why a call failed.
#[repr(C)]
pub struct Failure {
    /// For programs.
    pub kind: Kind,
    /// For people.
    pub message: Text,
}

/// A `Result`.
#[repr(C, u8)]
pub enum Outcome<T> {
    /// The call's result.
    Done(T),
    /// It failed.
    Failed(Failure),
}

impl<T> Outcome<T> {
    /// Runs `call`, and turns a panic into a failure.
    #[inline(always)]
    pub(crate) fn of(call: impl FnOnce() -> Result<T, Failure>) -> Self {
        let panicked = |_| Err(Failure { kind: Kind::Other, message: (&"an internal error, printed above").into() });
        catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(panicked).map_or_else(Self::Failed, Self::Done)
    }

    #[inline(always)]
    pub(crate) fn get(self) -> Result<T, Failure> {
        match self {
            Self::Done(value) => Ok(value),
            Self::Failed(failure) => Err(failure),
        }
    }
}
