//! What is used of torch, looked up once. It is not imported until it is needed.

use std::sync::Arc;

use pyo3::{
    exceptions::PyTypeError,
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyList, PyTuple},
};
use tensorduct::DType;

use super::{
    dlpack::{self, Describer},
    dtypes,
    helpers::{TORCH, once},
    hold::{FixedStorage, Hold},
    layout::Layout,
    owned::Owned,
};

/// No storage takes 32 TiB, and nearly all memory lies above this address.
const PAST_ANY_OFFSET: usize = 1 << 45;

/// `_torch_hooks.Hooks`.
#[derive(FromPyObject)]
struct Hooks {
    tensor: Py<PyAny>,
    parameter: Py<PyAny>,
    to_dlpack: Py<PyAny>,
    from_dlpack: Py<PyAny>,
    increment_versions: Py<PyAny>,
    dtypes: Vec<(String, Py<PyAny>, Option<Py<PyAny>>)>,
    resizable_offset: usize,
}

struct TorchDType {
    ours: DType,
    theirs: Py<PyAny>,
    /// What to view it as, if this torch's DLPack lacks it.
    stand_in: Option<Py<PyAny>>,
}

pub struct Torch {
    hooks: Hooks,
    dtypes: Vec<TorchDType>,
    describer: Option<Describer>,
}

static LOADED: PyOnceLock<Option<Torch>> = PyOnceLock::new();

impl Torch {
    pub fn if_in_use(py: Python<'_>) -> Option<&'static Self> {
        LOADED.get(py)?.as_ref()
    }

    pub fn if_installed(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        let load = || {
            let hooks: Option<Hooks> = TORCH.get(py, "load")?.call0()?.extract()?;
            Ok(hooks.map(|mut hooks| {
                let known = hooks.dtypes.drain(..).filter_map(|(name, theirs, stand_in)| {
                    Some(TorchDType { ours: dtypes::named(&name)?, theirs, stand_in })
                });
                let (dtypes, describer) = (known.collect(), Describer::of(hooks.tensor.bind(py)));
                Self { hooks, dtypes, describer }
            }))
        };
        once(py, &LOADED, load).map(Option::as_ref)
    }

    pub fn required(py: Python<'_>) -> PyResult<&'static Self> {
        Self::if_installed(py)?.ok_or_else(|| PyTypeError::new_err("torch cannot be imported"))
    }

    /// Whether `value` is a tensor or a parameter, and of no class that may behave otherwise.
    pub fn is_plain(&self, value: &Bound<'_, PyAny>) -> bool {
        let class = value.get_type();
        class.is(&self.hooks.tensor) || class.is(&self.hooks.parameter)
    }

    pub fn is_tensor(&self, value: &Bound<'_, PyAny>) -> PyResult<bool> {
        value.get_type().is_subclass(self.hooks.tensor.bind(value.py()))
    }

    /// Whether the values differ from the memory, which DLPack does not say. It releases the GIL.
    pub fn is_lazy(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let py = tensor.py();
        let code = self.dtype_of(tensor)?.ours.to_dlpack().0;
        Ok(tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            || code == DType::COMPLEX64.to_dlpack().0
                && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?)
    }

    /// DLPack calls `uint4` and its kind `uint8`, so torch itself is asked.
    fn dtype_of(&self, tensor: &Bound<'_, PyAny>) -> PyResult<&TorchDType> {
        let dtype = tensor.getattr(intern!(tensor.py(), "dtype"))?;
        self.dtypes.iter().find(|known| dtype.is(&known.theirs)).ok_or_else(|| {
            let fix = "use .view(torch.uint8), and view it back at the other end";
            PyTypeError::new_err(format!("{dtype} cannot travel: {fix}"))
        })
    }

    /// Where a tensor keeps its elements, until Python code next runs.
    pub fn layout(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Layout> {
        let (py, dtype) = (tensor.py(), self.dtype_of(tensor)?);
        let by_capsule = |tensor: &Bound<'_, PyAny>| {
            dlpack::layout_of(&dlpack::take(&self.hooks.to_dlpack.bind(py).call1((tensor,))?)?)
        };
        let layout = match (&dtype.stand_in, self.describer) {
            (Some(stand_in), _) => {
                by_capsule(&tensor.call_method0("detach")?.call_method1("view", (stand_in,))?)?
            }
            (None, Some(describer)) if self.is_tensor(tensor)? => {
                // SAFETY: it is an instance of the describer's class.
                unsafe { describer.read(tensor) }?
            }
            (None, _) => by_capsule(tensor)?,
        };
        // A view of storage that was freed, as FSDP does, points its offset past null.
        if layout.address < PAST_ANY_OFFSET && !layout.is_empty() {
            let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
            if layout.address <= offset.wrapping_mul(dtype.ours.size()) {
                return Err(no_memory());
            }
        }
        Ok(Layout { dtype: dtype.ours, ..layout })
    }

    /// Holds the storage of `tensor`, and sees to it that `layout` lies in there.
    pub fn hold<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        layout: &mut Layout,
    ) -> PyResult<(Hold, Bound<'py, PyAny>)> {
        let py = tensor.py();
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let inner: usize = storage.getattr(intern!(py, "_cdata"))?.extract()?;
        let flag = inner + self.hooks.resizable_offset;
        // SAFETY: `_torch_hooks` has tried that offset on this torch.
        let fixed = unsafe { FixedStorage::new(storage.clone(), flag, layout.device.is_cpu()) };
        // This also gives a copy-on-write storage memory of its own.
        let start: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let len: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        let memory = start..start.saturating_add(len);
        if !layout.lies_in(&memory) {
            layout.address = self.layout(tensor)?.address;
        }
        match layout.lies_in(&memory) {
            true => Ok((Hold::Storage(Arc::new(fixed)), storage)),
            false => Err(no_memory()),
        }
    }

    /// Gives `None` if this torch lacks the dtype.
    pub fn adopt<'py>(
        &self,
        py: Python<'py>,
        owned: &Owned,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let dtype = owned.tensor().dtype();
        let Some(known) = self.dtypes.iter().find(|known| known.ours == dtype) else {
            return Ok(None);
        };
        let adopt = |owned| self.hooks.from_dlpack.bind(py).call1((dlpack::legacy(py, owned)?,));
        Ok(Some(match known.stand_in {
            None => adopt(owned.clone())?,
            Some(_) => adopt(owned.as_integers())?.call_method1("view", (&known.theirs,))?,
        }))
    }
}

fn no_memory() -> PyErr {
    PyTypeError::new_err("its storage has no memory, or too little: gather or materialise it")
}

/// A torch tensor that is received into, as it was at the call.
pub struct TorchDestination {
    pub(super) tensor: Py<PyAny>,
    pub(super) storage: Py<PyAny>,
    pub(super) layout: Layout,
}

impl TorchDestination {
    /// If the tensor has been given other memory, what `given` would be with the memory it had.
    pub fn recover_if_moved<'py>(
        &self,
        given: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, Layout { address, dtype, shape, strides, .. }) = (given.py(), &self.layout);
        let now: usize = self.tensor.call_method0(py, intern!(py, "data_ptr"))?.extract(py)?;
        if now == *address || self.layout.is_empty() {
            return Ok(None);
        }
        let (shape, strides) = (PyTuple::new(py, shape)?, PyTuple::new(py, strides)?);
        let place = (given, &self.storage, address, dtypes::text_of(*dtype), shape, strides);
        TORCH.get(py, "as_it_was")?.call1(place).map(Some)
    }
}

/// Tells autograd that these tensors were written to.
pub fn mark_changed<'a>(
    py: Python<'_>,
    destinations: impl IntoIterator<Item = &'a TorchDestination>,
) -> PyResult<()> {
    let Some(torch) = Torch::if_in_use(py) else { return Ok(()) };
    let list = PyList::empty(py);
    destinations.into_iter().try_for_each(|destination| list.append(&destination.tensor))?;
    if !list.is_empty() {
        torch.hooks.increment_versions.call1(py, (list,))?;
    }
    Ok(())
}
