//! Borrows the memory of an object that speaks DLPack, such as a PyTorch tensor.
#![allow(unsafe_code)]

use crate::{
    buffer::{Kind, NOT_CONTIGUOUS, Span},
    error::{Result, argument},
};
use pyo3::{exceptions::PyTypeError, ffi, prelude::*, types::IntoPyDict};
use std::ffi::{CStr, c_void};

/// `DLTensor`, with which the unversioned `DLManagedTensor` begins.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context_and_deleter: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

const IS_READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;
/// Plain memory, and that which CUDA or ROCm has pinned.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];

/// Gives the memory and the capsule. That is left unconsumed, so it frees the tensor when it goes.
pub fn borrow(object: &Bound<'_, PyAny>) -> Result<(Span, Py<PyAny>)> {
    let py = object.py();
    // PyTorch may only note that a view is negated or conjugated, and DLPack cannot pass that on.
    for (test, cure) in [("is_neg", "resolve_neg"), ("is_conj", "resolve_conj")] {
        if let Some(test) = object.getattr_opt(test)?
            && test.call0()?.is_truthy()?
        {
            return Err(argument(format!(
                "the tensor's memory does not hold its values; pass what its {cure}() gives"
            )));
        }
    }
    let newest = [("max_version", (1, 0))].into_py_dict(py)?;
    let capsule = match object.call_method("__dlpack__", (), Some(&newest)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => object.call_method0("__dlpack__"),
        other => other,
    };
    let capsule =
        capsule.map_err(|it| argument(format!("the object will not lend its buffer: {it}")))?;
    // SAFETY: the first call takes any object, and the second only a capsule of that name.
    let content = |name: &CStr| unsafe {
        (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
    };
    // The old kind has no flags, and JAX gives it for arrays that must not change.
    let old_flags = if object.hasattr("untyped_storage")? { 0 } else { IS_READ_ONLY };
    // SAFETY: a capsule's name says what it holds, and every version begins with its number.
    let (tensor, flags) = unsafe {
        match (content(c"dltensor_versioned"), content(c"dltensor")) {
            (Some(managed), _) if *managed.cast::<u32>() == 1 => {
                let managed = &*managed.cast::<Versioned>();
                (&managed.tensor, managed.flags)
            }
            (_, Some(managed)) => (&*managed.cast::<Tensor>(), old_flags),
            _ => return Err(argument("__dlpack__ gave no tensor of a known version")),
        }
    };
    if !HOST_DEVICES.contains(&tensor.device[0]) {
        return Err(argument("the buffer is on a device, but allhands moves only CPU memory"));
    }
    Ok((tensor.span(flags & (IS_READ_ONLY | IS_COPY) == 0)?, capsule.unbind()))
}

impl Tensor {
    fn span(&self, is_writable: bool) -> Result<Span> {
        let Self { code, bits, lanes, .. } = *self;
        let (width, is_complex) = (usize::from(bits / 8), code == 5);
        let kind = match code {
            0 => Some(Kind::Signed),
            1 => Some(Kind::Unsigned),
            2 | 5 => Some(Kind::Float),
            4 => Some(Kind::BrainFloat),
            6 => Some(Kind::Bool),
            _ => None,
        };
        let scalar = kind.and_then(|kind| kind.scalar(width >> usize::from(is_complex)));
        let Some(scalar) = scalar.filter(|_| lanes == 1) else {
            return Err(argument(format!("DLPack's type {code} of {bits} bits cannot be used")));
        };
        let (mut count, mut is_contiguous) = (1_usize, true);
        for axis in (0..self.dimensions.max(0) as usize).rev() {
            // SAFETY: there is a length for each dimension, and a stride unless there are none.
            let (length, stride) = unsafe {
                (*self.shape.add(axis), (!self.strides.is_null()).then(|| *self.strides.add(axis)))
            };
            is_contiguous &= length == 1 || stride.is_none_or(|stride| stride == count as i64);
            count = count.saturating_mul(length as usize);
        }
        if count > 0 && !is_contiguous {
            return Err(argument(NOT_CONTIGUOUS));
        }
        let address = self.data.expose_provenance().wrapping_add(self.offset as usize);
        let bytes = count.saturating_mul(width);
        if isize::try_from(bytes).is_err() || address.checked_add(bytes).is_none() {
            return Err(argument("__dlpack__ gave a shape that no memory can hold"));
        }
        Ok(Span { address, bytes, scalar, is_complex, is_writable })
    }
}
