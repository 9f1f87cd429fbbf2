//! The caller's pointers. Only C makes one, and OCI's contract says what it points to.

use std::ffi::c_void;
use std::marker::PhantomData;

#[repr(transparent)]
pub struct Pointer<T = c_void>(*mut c_void, PhantomData<T>);

impl<T> Clone for Pointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Pointer<T> {}

impl<T> Default for Pointer<T> {
    fn default() -> Self {
        Self(std::ptr::null_mut(), PhantomData)
    }
}

impl<T> Pointer<T> {
    pub fn boxed(value: T) -> Self {
        Self(Box::into_raw(Box::new(value)).cast(), PhantomData)
    }

    /// To something that outlives the caller's use of it.
    pub fn to(value: *const T) -> Self {
        Self(value.cast_mut().cast(), PhantomData)
    }

    pub fn free(self) {
        // SAFETY: a handle comes from `boxed`, and is freed once.
        drop(unsafe { Box::from_raw(self.0.cast::<T>()) });
    }

    pub fn cast<U>(self) -> Pointer<U> {
        Pointer(self.0, PhantomData)
    }

    /// Null stays null.
    pub fn at(self, index: usize) -> Self {
        let index = if self.0.is_null() { 0 } else { index };
        Self(self.0.cast::<T>().wrapping_add(index).cast(), PhantomData)
    }

    pub fn get<'h>(self) -> &'h mut T {
        // SAFETY: the caller passes live handles and buffers, and uses each on one thread at a time.
        unsafe { self.0.cast::<T>().as_mut() }.unwrap()
    }

    /// For the handles that `OCIBreak` reads during another thread's call.
    pub fn shared<'h>(self) -> &'h T {
        // SAFETY: the handle is live, and a call changes it only through its mutex.
        unsafe { self.0.cast::<T>().as_ref() }.unwrap()
    }

    /// A null pointer asks for nothing.
    pub fn put(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: OCI says of each result how wide it is, and the caller has room for that.
            unsafe { self.0.cast::<T>().write_unaligned(value) }
        }
    }
}

impl Pointer<u8> {
    pub fn bytes<'b>(self, length: usize) -> &'b mut [u8] {
        if length == 0 {
            return &mut [];
        }
        // SAFETY: the caller has given this length for this buffer.
        unsafe { std::slice::from_raw_parts_mut(self.0.cast(), length) }
    }

    pub fn text(self, length: u32) -> String {
        String::from_utf8(self.bytes(length as usize).into()).unwrap()
    }
}
