//! Views a Python object's memory as a tensor, with no copy.

use pyo3::{
    exceptions::{PyException, PyTypeError},
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyMemoryView, PyType},
};
use tensorduct::{Device, RawTensor, Stream, Tensor, TensorMut, backend::Owner};

use super::{
    Layout, Origin, buffer, dlpack,
    frameworks::{NumPy, Torch, helper},
};
use crate::{
    error::{Failure, Fallible},
    process::{Keep, Process},
};

/// No storage takes 32 TiB, and nearly all memory lies above this address.
const PAST_ANY_OFFSET: usize = 1 << 45;

/// Imports the tensors of one call.
pub struct Importer<'py> {
    py: Python<'py>,
    process: &'static Process,
    /// Whether the transfer outlasts the call, during which the caller may rebind `tensor.data`.
    outlasts_call: bool,
    stream: Option<(Device, Stream)>,
    /// Whether any tensor so far came from `pipe.alloc`.
    pub saw_shared_memory: bool,
}

/// Memory to receive into, and the torch tensor that must hear of it.
pub struct Destination {
    pub tensor: TensorMut,
    pub torch: Option<Py<PyAny>>,
}

struct Found<'py> {
    layout: Layout,
    owner: Bound<'py, PyAny>,
    origin: Origin,
}

/// A dimension, and the indices to pick along it.
type Picks = Option<(usize, Vec<usize>)>;

impl<'py> Importer<'py> {
    pub fn new(py: Python<'py>, process: &'static Process, outlasts_call: bool) -> Self {
        Self { py, process, outlasts_call, stream: None, saw_shared_memory: false }
    }

    pub fn source(&mut self, name: &str, value: &Bound<'py, PyAny>) -> Fallible<(Tensor, Origin)> {
        let mut import = || -> Fallible<_> {
            let (value, picks) = split_pages(value)?;
            let Found { layout, owner, origin } = self.find(&value, false)?;
            let raw = self.raw(&layout, origin)?;
            let shared = self.process.shared_memory.owner_at(layout.address);
            self.saw_shared_memory |= shared.is_some();
            let owner = shared.unwrap_or_else(|| Owner::new(Keep::new(owner)));
            // SAFETY: the owner keeps the memory alive. Python cannot promise that nobody writes to
            // it, so the docs ask for that; the bytes are only ever copied, never acted on.
            let tensor = unsafe { Tensor::from_raw(raw, owner) }?;
            match picks {
                Some((dim, ids)) => Ok((tensor.pages(dim, ids)?, origin)),
                None => Ok((tensor, origin)),
            }
        };
        import().map_err(|failure| explain(value.py(), failure, "send", name))
    }

    pub fn destination(&mut self, name: &str, value: &Bound<'py, PyAny>) -> Fallible<Destination> {
        let mut import = || -> Fallible<_> {
            let (value, picks) = split_pages(value)?;
            let Found { layout, owner, origin } = self.find(&value, true)?;
            if layout.read_only {
                return Err(PyTypeError::new_err("it is read-only: use a writable copy").into());
            }
            let raw = self.raw(&layout, origin)?;
            // SAFETY: as in `source`, and the memory is writable.
            let mut tensor = unsafe { TensorMut::from_raw(raw, Keep::new(owner)) }?;
            if let Some((dim, ids)) = picks {
                tensor = tensor.pages(dim, ids)?;
            }
            Ok(Destination { tensor, torch: (origin == Origin::Torch).then(|| value.unbind()) })
        };
        import().map_err(|failure| explain(value.py(), failure, "receive into", name))
    }

    /// Views a tensor that torch has just allocated on `stream`.
    pub fn fresh(&self, tensor: &Bound<'py, PyAny>, stream: usize) -> Fallible<TensorMut> {
        let layout = Torch::required(self.py)?.layout(tensor)?;
        // SAFETY: torch never destroys its streams. Nobody else has seen the tensor yet.
        unsafe {
            let raw = raw_tensor(&layout).stream(Stream::from_raw(stream));
            Ok(TensorMut::from_raw(raw, Keep::new(tensor.clone()))?)
        }
    }

    fn raw<'a>(&mut self, layout: &'a Layout, origin: Origin) -> PyResult<RawTensor<'a>> {
        let (Device::Cuda(ordinal), Origin::Torch) = (layout.device, origin) else {
            return Ok(raw_tensor(layout));
        };
        let stream = match self.stream {
            Some((device, stream)) if device == layout.device => stream,
            _ => {
                let handle = helper(self.py, "current_stream")?.call1((ordinal,))?.extract()?;
                // SAFETY: torch uses the primary context, and never destroys its streams.
                unsafe { Stream::from_raw(handle) }
            }
        };
        self.stream = Some((layout.device, stream));
        Ok(raw_tensor(layout).stream(stream))
    }

    fn find(&self, value: &Bound<'py, PyAny>, writable: bool) -> PyResult<Found<'py>> {
        match self.find_plain(value) {
            Ok(Some(found)) => return Ok(found),
            Err(error) if !error.is_instance_of::<PyException>(self.py) => return Err(error),
            // The long way either mends it or has a better error.
            Ok(None) | Err(_) => {}
        }
        let normalised = helper(self.py, "normalise")?.call1((value, writable))?;
        let (kind, plain): (String, Bound<'py, PyAny>) = normalised.extract()?;
        match kind.as_str() {
            "torch" => from_torch(Torch::required(self.py)?, &plain),
            "numpy" => {
                NumPy::if_installed(self.py).and_then(|_| from_buffer(&plain, Origin::NumPy))
            }
            "buffer" => from_buffer(&plain, Origin::Other),
            _ => Ok(Found { layout: dlpack::read(&plain)?, owner: plain, origin: Origin::Other }),
        }
    }

    /// The short way, which runs no Python code, for what nearly every message holds.
    fn find_plain(&self, value: &Bound<'py, PyAny>) -> PyResult<Option<Found<'py>>> {
        let (py, class) = (self.py, value.get_type());
        if NumPy::if_in_use(py).is_some_and(|numpy| class.is(&numpy.ndarray)) {
            return from_buffer(value, Origin::NumPy).map(Some);
        }
        let is_plain = |torch: &&Torch| class.is(&torch.tensor) || class.is(&torch.parameter);
        let Some(torch) = Torch::if_in_use(py).filter(is_plain) else { return Ok(None) };
        let found = match self.outlasts_call {
            true => from_torch(torch, &value.call_method0(intern!(py, "detach"))?)?,
            false => from_torch(torch, value)?,
        };
        // DLPack drops these two marks without a word.
        let is_complex =
            found.layout.dtype.to_dlpack().0 == tensorduct::DType::COMPLEX64.to_dlpack().0;
        let is_lazy = value.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            || is_complex && value.call_method0(intern!(py, "is_conj"))?.is_truthy()?;
        Ok((!is_lazy).then_some(found))
    }
}

fn raw_tensor(layout: &Layout) -> RawTensor<'_> {
    let raw = RawTensor::new(layout.address as *const u8, layout.dtype, &layout.shape);
    match layout.strides.is_empty() {
        true => raw.device(layout.device),
        false => raw.device(layout.device).strides(&layout.strides),
    }
}

fn from_torch<'py>(torch: &Torch, tensor: &Bound<'py, PyAny>) -> PyResult<Found<'py>> {
    let layout = torch.layout(tensor)?;
    // A view of storage that was freed, as FSDP does, points its offset past null.
    if layout.address < PAST_ANY_OFFSET && !layout.shape.contains(&0) {
        let offset = tensor.call_method0(intern!(tensor.py(), "storage_offset"))?;
        if layout.address <= offset.extract::<usize>()?.wrapping_mul(layout.dtype.size()) {
            let text = "its storage has no memory: gather or materialise it";
            return Err(PyTypeError::new_err(text));
        }
    }
    Ok(Found { layout, owner: tensor.clone(), origin: Origin::Torch })
}

fn from_buffer<'py>(value: &Bound<'py, PyAny>, origin: Origin) -> PyResult<Found<'py>> {
    let view = PyMemoryView::from(value)?;
    Ok(Found { layout: buffer::read(&view)?, owner: view.into_any(), origin })
}

fn split_pages<'py>(value: &Bound<'py, PyAny>) -> PyResult<(Bound<'py, PyAny>, Picks)> {
    static PAGES: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    if !value.get_type().is(PAGES.import(value.py(), "tensorduct._message", "Pages")?) {
        return Ok((value.clone(), None));
    }
    let picks = (value.getattr("dim")?.extract()?, value.getattr("ids")?.extract()?);
    Ok((value.getattr("cache")?, Some(picks)))
}

/// Names the key. Whatever a library raises about a tensor becomes a `TypeError`.
fn explain(py: Python<'_>, failure: Failure, verb: &str, name: &str) -> Failure {
    match failure {
        Failure::Engine(error) => error.context(format_args!("cannot {verb} '{name}'")).into(),
        Failure::Python(error) if error.is_instance_of::<PyException>(py) => PyTypeError::new_err(
            format!("cannot {verb} '{}': {}", name.escape_debug(), error.value(py)),
        )
        .into(),
        interruption => interruption,
    }
}
