//! Finds the memory of Python objects, and keeps it alive.
#![allow(unsafe_code)]

use crate::{
    dlpack,
    error::{Result, argument},
    reentry,
};
use allhands::untyped::Scalar;
use parking_lot::Mutex;
use pyo3::{
    ffi, intern,
    prelude::*,
    types::{PyList, PyTuple},
};
use std::ffi::{CStr, c_char, c_int, c_void};

/// Contiguous memory, which lasts as long as the [`Loans`] that found it.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub address: usize,
    pub bytes: usize,
    pub scalar: Scalar,
    /// Each element is then two scalars.
    pub is_complex: bool,
    pub is_writable: bool,
}

impl Span {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.address.max(other.address) < self.end().min(other.end())
    }

    pub fn end(&self) -> usize {
        self.address + self.bytes
    }

    /// The bytes in one of the owner's elements.
    pub fn width(&self) -> usize {
        self.scalar.width() << usize::from(self.is_complex)
    }

    /// An empty buffer may have any address, which a slice may not.
    pub fn as_slice<T>(&self) -> *mut [T] {
        let start = match self.bytes {
            0 => std::ptr::dangling_mut(),
            _ => std::ptr::with_exposed_provenance_mut(self.address),
        };
        std::ptr::slice_from_raw_parts_mut(start, self.bytes / size_of::<T>())
    }
}

/// One side of a call.
#[derive(Clone)]
pub enum Spans {
    None,
    One(Span),
    List(Vec<Span>),
}

impl Spans {
    pub fn all(&self) -> &[Span] {
        match self {
            Self::None => &[],
            Self::One(span) => std::slice::from_ref(span),
            Self::List(spans) => spans,
        }
    }

    pub fn all_mut(&mut self) -> &mut [Span] {
        match self {
            Self::None => &mut [],
            Self::One(span) => std::slice::from_mut(span),
            Self::List(spans) => spans,
        }
    }
}

/// `Py_buffer`. The stable ABI has it from 3.11 on, and 3.10 has the same layout and functions.
#[repr(C)]
struct View {
    address: *mut c_void,
    owner: *mut ffi::PyObject,
    bytes: isize,
    width: isize,
    is_read_only: c_int,
    dimensions: c_int,
    format: *const c_char,
    shape_and_the_rest: [*mut c_void; 4],
}

const WITH_STRIDES_AND_FORMAT: c_int = 0x1c;

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut ffi::PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut ffi::PyObject, view: *mut View, flags: c_int) -> c_int;
    fn PyBuffer_IsContiguous(view: *const View, order: c_char) -> c_int;
    fn PyBuffer_Release(view: *mut View);
}

enum Loan {
    /// It may point into itself, so it never moves.
    View(*mut View),
    Owner(#[allow(dead_code)] Py<PyAny>),
    Tensor(Py<PyAny>),
}

// SAFETY: a view is touched only when it is made and dropped, both times with the GIL.
unsafe impl Send for Loan {}

/// What keeps a call's memory alive. It must be dropped with the GIL.
#[derive(Default)]
pub struct Loans {
    /// Most calls have only this, which needs no list.
    first: Option<Loan>,
    others: Vec<Loan>,
}

/// A buffer that is only read, with its loan. It must be dropped with the GIL.
pub struct Input {
    span: Span,
    _loans: Loans,
}

impl Input {
    pub fn borrow(object: &Bound<'_, PyAny>) -> Result<Self> {
        let mut loans = Loans::default();
        let span = loans.span(object, Access { is_described: false, writes: false })?;
        Ok(Self { span, _loans: loans })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `self` holds the loan.
        unsafe { &*self.span.as_slice() }
    }
}

/// The loans of a message. It is a Python object, whose release PyO3 puts off until some thread has
/// the GIL.
#[pyclass(frozen)]
pub struct Lease(Mutex<Loans>);

impl Lease {
    /// Gives one reference for the call and one for its handle.
    pub fn new(py: Python<'_>, mut loans: Loans) -> PyResult<[Py<Self>; 2]> {
        loans.pin_storages(py)?;
        let lease = Py::new(py, Self(Mutex::new(loans)))?;
        Ok([lease.clone_ref(py), lease])
    }

    /// Gives the memory back now, so that its owner may resize it. The call must be done with it.
    pub fn end(&self, _: Python<'_>) {
        // Their drop can run any code, so it comes after the lock's.
        let loans = std::mem::take(&mut *self.0.lock());
        drop(loans);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Self::View(view) = *self {
            // SAFETY: it came from a box. Releasing one that was never filled does nothing.
            unsafe {
                PyBuffer_Release(view);
                drop(Box::from_raw(view));
            }
        }
    }
}

/// How a caller gives its buffers, and which side of the call this is.
#[derive(Clone, Copy)]
pub struct Access {
    /// The PyTorch backend has looked at its tensors already, and gives each as a tuple of its
    /// address, its bytes, its place in [`SCALARS`] and itself.
    pub is_described: bool,
    pub writes: bool,
}

/// With their names in PyTorch.
pub const SCALARS: [(&str, Scalar); 13] = [
    ("uint8", Scalar::U8),
    ("uint16", Scalar::U16),
    ("uint32", Scalar::U32),
    ("uint64", Scalar::U64),
    ("int8", Scalar::I8),
    ("int16", Scalar::I16),
    ("int32", Scalar::I32),
    ("int64", Scalar::I64),
    ("float16", Scalar::F16),
    ("bfloat16", Scalar::Bf16),
    ("float32", Scalar::F32),
    ("float64", Scalar::F64),
    ("bool", Scalar::Bool),
];

pub const NOT_CONTIGUOUS: &str = "the buffer is not contiguous in C order; pass a copy that is";

impl Loans {
    /// Makes the loans outlast a change to their tensors. A tensor lets go of its memory when it is
    /// given other data.
    pub fn pin_storages(&mut self, py: Python<'_>) -> PyResult<()> {
        let storages = self.first.iter().chain(&self.others).filter_map(|loan| match loan {
            Loan::Tensor(it) => Some(it.call_method0(py, intern!(py, "untyped_storage"))),
            _ => None,
        });
        let storages: Vec<_> = reentry::run(py, || storages.collect::<PyResult<_>>())?;
        self.others.extend(storages.into_iter().map(Loan::Owner));
        Ok(())
    }

    fn keep(&mut self, loan: Loan) {
        match self.first {
            None => self.first = Some(loan),
            Some(_) => self.others.push(loan),
        }
    }

    /// Takes `None`, a buffer or a list of buffers.
    pub fn spans(&mut self, object: &Bound<'_, PyAny>, access: Access) -> Result<Spans> {
        if object.is_none() {
            Ok(Spans::None)
        } else if let Ok(list) = object.cast::<PyList>() {
            list.iter().map(|it| self.span(&it, access)).collect::<Result<_>>().map(Spans::List)
        } else {
            self.span(object, access).map(Spans::One)
        }
    }

    pub fn span(&mut self, object: &Bound<'_, PyAny>, access: Access) -> Result<Span> {
        let span = if access.is_described {
            let tuple = object.cast::<PyTuple>().map_err(PyErr::from)?;
            // PyO3 reads signed numbers faster.
            let (address, bytes, code, owner): (i64, i64, u8, _) = tuple.extract()?;
            let (address, bytes, (_, scalar)) =
                (address as usize, bytes as usize, SCALARS[usize::from(code)]);
            self.keep(Loan::Tensor(owner));
            Span { address, bytes, scalar, is_complex: false, is_writable: true }
        // SAFETY: the object is alive, and this thread has the GIL.
        } else if unsafe { PyObject_CheckBuffer(object.as_ptr()) } == 1 {
            reentry::run(object.py(), || self.view(object))?
        } else if reentry::run(object.py(), || object.hasattr("__dlpack__"))? {
            reentry::run(object.py(), || self.dlpack(object))?
        } else {
            let name = object.get_type().name()?;
            return Err(argument(format!(
                "a {name} is not a buffer; pass an array, or use a call for objects"
            )));
        };
        if access.writes && !span.is_writable {
            return Err(argument("the buffer is read-only, but this call writes to it"));
        }
        if span.bytes > 0 && span.address == 0 {
            return Err(argument("the buffer has no memory of its own"));
        }
        if span.bytes > 0 && !span.address.is_multiple_of(span.scalar.width()) {
            return Err(argument("the buffer is not aligned for its elements"));
        }
        Ok(span)
    }

    fn dlpack(&mut self, object: &Bound<'_, PyAny>) -> Result<Span> {
        let (span, capsule) = dlpack::borrow(object)?;
        self.keep(Loan::Owner(capsule));
        Ok(span)
    }

    fn view(&mut self, object: &Bound<'_, PyAny>) -> Result<Span> {
        // SAFETY: zeroes are a valid view. The loan frees it, and its exporter keeps the format
        // alive until then.
        let (view, format, is_contiguous) = unsafe {
            let view = Box::into_raw(Box::new(std::mem::zeroed::<View>()));
            self.keep(Loan::View(view));
            if PyObject_GetBuffer(object.as_ptr(), view, WITH_STRIDES_AND_FORMAT) != 0 {
                let cause = PyErr::fetch(object.py());
                // The buffer protocol has no format for bf16, so JAX lends that only by DLPack.
                return self.dlpack(object).map_err(|_| {
                    argument(format!("the object will not lend its buffer: {cause}"))
                });
            }
            let format = (*view).format;
            let format = if format.is_null() { c"B" } else { CStr::from_ptr(format) };
            (&*view, format, PyBuffer_IsContiguous(view, b'C' as c_char) == 1)
        };
        let Some((scalar, is_complex)) = element(format.to_bytes(), view.width as usize) else {
            return Err(argument(format!(
                "the buffer's format is {format:?}, but only numbers and booleans in this \
                 machine's byte order can be used"
            )));
        };
        if !is_contiguous {
            return Err(argument(NOT_CONTIGUOUS));
        }
        let address = view.address.expose_provenance();
        Ok(Span {
            address,
            bytes: view.bytes as usize,
            scalar,
            is_complex,
            is_writable: view.is_read_only == 0,
        })
    }
}

/// Reads a format of the `struct` module.
fn element(format: &[u8], width: usize) -> Option<(Scalar, bool)> {
    const NATIVE: u8 = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    let code = match format {
        [b'@' | b'=' | NATIVE, code @ ..] | code => code,
    };
    let (kind, is_complex) = match code {
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => (Kind::Signed, false),
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => (Kind::Unsigned, false),
        [b'e' | b'f' | b'd'] => (Kind::Float, false),
        [b'Z', b'f' | b'd'] | [b'F' | b'D'] => (Kind::Float, true),
        [b'?'] => (Kind::Bool, false),
        _ => return None,
    };
    Some((kind.scalar(width >> usize::from(is_complex))?, is_complex))
}

#[derive(Clone, Copy)]
pub enum Kind {
    Signed,
    Unsigned,
    Float,
    BrainFloat,
    Bool,
}

impl Kind {
    pub fn scalar(self, width: usize) -> Option<Scalar> {
        use Scalar::*;
        let family: &[Scalar] = match self {
            Self::Signed => &[I8, I16, I32, I64],
            Self::Unsigned => &[U8, U16, U32, U64],
            Self::Float => &[F16, F32, F64],
            Self::BrainFloat => &[Bf16],
            Self::Bool => &[Bool],
        };
        family.iter().copied().find(|scalar| scalar.width() == width)
    }
}
