//! What is used of NumPy and torch, looked up once. Neither is imported until it is needed.

use pyo3::{exceptions::PyTypeError, prelude::*, sync::PyOnceLock, types::PyList};

use super::{
    Layout,
    dlpack::{self, Describer},
};

pub(super) struct Torch {
    pub tensor: Py<PyAny>,
    pub parameter: Py<PyAny>,
    describer: Option<Describer>,
    to_dlpack: Py<PyAny>,
    pub from_dlpack: Py<PyAny>,
    increment_version: Py<PyAny>,
}

pub(super) struct NumPy {
    pub ndarray: Py<PyAny>,
    pub asarray: Py<PyAny>,
}

static TORCH: PyOnceLock<Option<Torch>> = PyOnceLock::new();
static NUMPY: PyOnceLock<Option<NumPy>> = PyOnceLock::new();

/// A function of `tensorduct._frameworks`.
pub fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let module = once(py, &MODULE, || Ok(py.import("tensorduct._frameworks")?.unbind()))?;
    module.bind(py).getattr(name)
}

/// Holds no lock while `make` runs, since an import may wait for other threads, or fork.
fn once<T>(
    py: Python<'_>,
    cell: &'static PyOnceLock<T>,
    make: impl FnOnce() -> PyResult<T>,
) -> PyResult<&'static T> {
    if let Some(made) = cell.get(py) {
        return Ok(made);
    }
    let made = make()?;
    Ok(cell.get_or_init(py, || made))
}

impl Torch {
    pub fn if_in_use(py: Python<'_>) -> Option<&'static Self> {
        TORCH.get(py)?.as_ref()
    }

    pub fn if_installed(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        let load = || {
            let hooks: Option<[Py<PyAny>; 5]> = helper(py, "torch_hooks")?.call0()?.extract()?;
            Ok(hooks.map(|[tensor, parameter, to_dlpack, from_dlpack, increment_version]| {
                let describer = Describer::of(tensor.bind(py));
                Self { tensor, parameter, describer, to_dlpack, from_dlpack, increment_version }
            }))
        };
        once(py, &TORCH, load).map(Option::as_ref)
    }

    pub fn required(py: Python<'_>) -> PyResult<&'static Self> {
        Self::if_installed(py)?.ok_or_else(|| PyTypeError::new_err("torch cannot be imported"))
    }

    /// Where a tensor keeps its elements, for as long as it lives and is given no other storage.
    pub fn layout(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Layout> {
        let py = tensor.py();
        match self.describer {
            // SAFETY: it is an instance of the describer's class.
            Some(describer) if tensor.get_type().is_subclass(self.tensor.bind(py))? => unsafe {
                describer.read(tensor)
            },
            _ => dlpack::read(&self.to_dlpack.bind(py).call1((tensor,))?),
        }
    }
}

impl NumPy {
    pub fn if_in_use(py: Python<'_>) -> Option<&'static Self> {
        NUMPY.get(py)?.as_ref()
    }

    pub fn if_installed(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        let load = || {
            let numpy = helper(py, "optional")?.call1(("numpy",))?;
            if numpy.is_none() {
                return Ok(None);
            }
            let (ndarray, asarray) = (numpy.getattr("ndarray")?, numpy.getattr("asarray")?);
            Ok(Some(Self { ndarray: ndarray.unbind(), asarray: asarray.unbind() }))
        };
        once(py, &NUMPY, load).map(Option::as_ref)
    }
}

/// Tells autograd that these torch tensors were written to.
pub fn mark_changed<'a>(
    py: Python<'_>,
    tensors: impl IntoIterator<Item = &'a Py<PyAny>>,
) -> PyResult<()> {
    let Some(torch) = Torch::if_in_use(py) else { return Ok(()) };
    let list = PyList::empty(py);
    tensors.into_iter().try_for_each(|tensor| list.append(tensor))?;
    if !list.is_empty() {
        torch.increment_version.call1(py, (list,))?;
    }
    Ok(())
}

/// Whether `value` is sure to be one tensor, and not a collection of them.
pub fn is_plain_tensor(value: &Bound<'_, PyAny>) -> bool {
    let (py, class) = (value.py(), value.get_type());
    Torch::if_in_use(py).is_some_and(|torch| class.is(&torch.tensor))
        || NumPy::if_in_use(py).is_some_and(|numpy| class.is(&numpy.ndarray))
}
