//! Questions about an object that need no view of its memory.

use pyo3::{ffi, prelude::*};

use super::{flat::Flat, helpers::FRAMEWORKS, numpy::NumPy, torch::Torch};

/// Whether `value` is sure to be one tensor, and not a collection of them.
pub fn is_plain_tensor(value: &Bound<'_, PyAny>) -> bool {
    Torch::if_in_use(value.py()).is_some_and(|torch| torch.is_plain(value))
        || NumPy::if_in_use(value.py()).is_some_and(|numpy| value.get_type().is(&numpy.ndarray))
        || value.is_exact_instance_of::<Flat>()
}

/// Whether `value` is a view of torch's whose values have yet to be negated or conjugated.
pub fn is_lazy(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    match Torch::if_in_use(value.py()) {
        Some(torch) if torch.is_plain(value) => torch.is_lazy(value),
        _ => Ok(false),
    }
}

/// Whether this reference is the only way to the tensor's memory.
pub fn is_out_of_reach(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    // SAFETY: we hold the GIL and a reference.
    if unsafe { ffi::Py_REFCNT(value.as_ptr()) } != 1 {
        return Ok(false);
    }
    FRAMEWORKS.get(value.py(), "is_sole_view")?.call1((value,))?.is_truthy()
}
