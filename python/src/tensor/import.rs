//! Views a Python object's memory as a tensor.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dlpark::{DlpackFlags, python::ImportedDlpack};
use foldhash::HashMap;
use pyo3::{
    exceptions::{PyException, PyMemoryError, PyTypeError},
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyBytes, PyMemoryView, PyType},
};
use smallvec::SmallVec;
use tensorduct::{DType, Device, Stream, Tensor, TensorMut, TensorSpec};

use super::{
    buffer, dlpack, dtypes,
    flat::Flat,
    helpers::{FRAMEWORKS, GPU},
    hold::{Hold, Holds},
    layout::{Layout, Origin},
    numpy::NumPy,
    shared_memory,
    torch::{Torch, TorchDestination},
};
use crate::{
    error::{Failure, Fallible},
    keep::Keep,
};

/// Up to here, copying a source takes less time than holding it.
const QUICKER_TO_COPY: usize = 1 << 10;

/// The library maps no smaller tensor of a large message.
const WORTH_MAPPING: usize = 1 << 20;

/// Imports the tensors of one call.
pub struct Importer<'py> {
    py: Python<'py>,
    /// Whether copies may be left queued on torch's streams.
    is_ordered: bool,
    /// Whether sources must be the user's very memory, however small.
    is_publishing: bool,
    pub streams: Streams,
    holds: Holds,
    /// Tells this call from others, once that matters.
    call: Option<u64>,
    /// The sources that were copied, so that tied ones stay tied. The first needs no map.
    first_copy: Option<(Place, Copied<'py>)>,
    copies: HashMap<Place, Copied<'py>>,
    /// Whether any tensor so far came from `pipe.alloc`.
    pub saw_shared_memory: bool,
}

/// torch's current stream, for each GPU that a call's tensors are on.
pub type Streams = SmallVec<[(Device, Stream); 1]>;

type Place = (usize, DType, SmallVec<[usize; 4]>);
/// The original is kept so that no other tensor can come to have its address.
type Copied<'py> = (Tensor, Memory<'py>);

pub struct Source {
    pub tensor: Tensor,
    pub origin: Origin,
    /// Whether nobody can change it.
    pub is_constant: bool,
}

/// Memory to receive into, and the torch tensor that must hear of it.
pub struct Destination {
    pub tensor: TensorMut,
    pub torch: Option<TorchDestination>,
}

/// Memory that is not held yet, and so is only sure to be there until Python code next runs.
enum Memory<'py> {
    Torch(&'static Torch, Bound<'py, PyAny>),
    Buffer(Bound<'py, PyMemoryView>),
    Export(ImportedDlpack),
}

struct Found<'py> {
    layout: Layout,
    memory: Memory<'py>,
    origin: Origin,
    is_constant: bool,
}

/// `_frameworks.Plain`.
#[derive(FromPyObject)]
struct Plain<'py> {
    interface: String,
    value: Bound<'py, PyAny>,
    library: String,
    dtype: Option<String>,
    is_constant: bool,
    is_writable: bool,
}

/// How a tensor is to be seen.
#[derive(PartialEq)]
enum View {
    AsItIs,
    Flat,
    /// A dimension, and the indices to pick along it.
    Pages(usize, SmallVec<[usize; 16]>),
}

impl<'py> Importer<'py> {
    pub fn new(py: Python<'py>) -> Self {
        let (is_ordered, is_publishing, saw_shared_memory) = Default::default();
        let (streams, holds, call, first_copy, copies) = Default::default();
        Self {
            py,
            is_ordered,
            is_publishing,
            streams,
            holds,
            call,
            first_copy,
            copies,
            saw_shared_memory,
        }
    }

    pub fn for_publishing(self) -> Self {
        Self { is_publishing: true, ..self }
    }

    pub fn ordered(self, is_ordered: bool) -> Self {
        Self { is_ordered, ..self }
    }

    pub fn into_holds(self) -> Holds {
        self.holds
    }

    pub fn source(&mut self, name: &str, value: &Bound<'py, PyAny>) -> Fallible<Source> {
        let verb = if self.is_publishing { "publish" } else { "send" };
        self.import(value, true).map_err(|failure| explain(self.py, failure, verb, name))
    }

    /// Keeps the GIL for a plain tensor. If that `is_lazy`, this is its memory and not its values.
    pub fn source_even_if_lazy(
        &mut self,
        name: &str,
        value: &Bound<'py, PyAny>,
    ) -> Fallible<Source> {
        self.import(value, false).map_err(|failure| explain(self.py, failure, "send", name))
    }

    fn import(&mut self, value: &Bound<'py, PyAny>, minds_lazy: bool) -> Fallible<Source> {
        let (value, view) = split_view(value)?;
        let Found { mut layout, memory, origin, mut is_constant } =
            find(&value, false, minds_lazy || view != View::AsItIs)?;
        if view == View::Flat {
            layout.flatten()?;
        }
        let is_tiny = !self.is_publishing
            && layout.device.is_cpu()
            && layout.strides.is_empty()
            && layout.address != 0
            && layout.span() <= QUICKER_TO_COPY;
        let tensor = if let Some(owner) = shared_memory::owner_of(&layout) {
            self.saw_shared_memory = true;
            // SAFETY: the memory is the library's own, and the owner's.
            unsafe { Tensor::from_raw(layout.raw(), owner) }?
        } else if is_tiny {
            is_constant = true;
            self.copy(layout, memory)?
        } else {
            let mut is_lasting = false;
            let hold = match memory {
                Memory::Torch(torch, tensor) => {
                    let (hold, storage) = torch.hold(&tensor, &mut layout)?;
                    let may_be_mapped = !layout.device.is_cpu() && layout.span() >= WORTH_MAPPING;
                    is_lasting = may_be_mapped && self.has_sent_before(&storage)?;
                    hold
                }
                Memory::Buffer(view) => Hold::of_buffer(view)?,
                Memory::Export(export) => Hold::of_export(export),
            };
            self.holds.note(&hold);
            let stream = self.stream_of(&layout, origin)?;
            // SAFETY: the layout came with the memory.
            unsafe { hold.into_source(layout.raw().stream(stream), is_lasting) }?
        };
        let tensor = match view {
            View::Pages(dim, ids) => tensor.pages(dim, ids)?,
            _ => tensor,
        };
        Ok(Source { tensor, origin, is_constant })
    }

    /// Whether an earlier call was given this very storage, as it is when weights are sent again.
    fn has_sent_before(&mut self, storage: &Bound<'py, PyAny>) -> PyResult<bool> {
        static LAST_CALL: AtomicU64 = AtomicU64::new(0);
        let call = *self.call.get_or_insert_with(|| LAST_CALL.fetch_add(1, Relaxed));
        let mark = intern!(self.py, "_tensorduct_first_sent");
        match storage.getattr_opt(mark)? {
            Some(first) => Ok(first.extract::<u64>()? != call),
            None => storage.setattr(mark, call).map(|()| false),
        }
    }

    fn copy(&mut self, layout: Layout, original: Memory<'py>) -> Fallible<Tensor> {
        let (len, place) = (layout.span(), (layout.address, layout.dtype, layout.shape));
        let first = self.first_copy.as_ref().filter(|(other, _)| *other == place);
        if let Some((copy, _)) = first.map(|(_, copied)| copied).or_else(|| self.copies.get(&place))
        {
            return Ok(copy.clone());
        }
        // SAFETY: the bytes are contiguous, on the host and not at null, and no Python code has run
        // since they were found.
        let bytes = unsafe { std::slice::from_raw_parts(place.0 as *const u8, len) };
        let copy = TensorMut::copy_from_bytes(bytes, place.1, &place.2)?.freeze();
        match self.first_copy {
            None => self.first_copy = Some((place, (copy.clone(), original))),
            Some(_) => drop(self.copies.insert(place, (copy.clone(), original))),
        }
        Ok(copy)
    }

    pub fn destination(&mut self, name: &str, value: &Bound<'py, PyAny>) -> Fallible<Destination> {
        let mut import = || -> Fallible<_> {
            let (value, view) = split_view(value)?;
            let Found { mut layout, memory, origin, .. } = find(&value, true, true)?;
            if view == View::Flat {
                layout.flatten()?;
            }
            if layout.read_only {
                return Err(PyTypeError::new_err("it is read-only: use a writable copy").into());
            }
            let (hold, torch) = match memory {
                Memory::Torch(torch, plain) => {
                    let (hold, storage) = torch.hold(&plain, &mut layout)?;
                    let (tensor, storage) = (value.unbind(), storage.unbind());
                    let watched = || TorchDestination { tensor, storage, layout: layout.clone() };
                    (hold, (view != View::Flat).then(watched))
                }
                Memory::Buffer(view) => (Hold::of_buffer(view)?, None),
                Memory::Export(export) => (Hold::of_export(export), None),
            };
            self.holds.note(&hold);
            let stream = self.stream_of(&layout, origin)?;
            // SAFETY: the layout came with the memory, and is not read-only.
            let mut tensor = unsafe { hold.into_destination(layout.raw().stream(stream)) }?;
            if let View::Pages(dim, ids) = view {
                tensor = tensor.pages(dim, ids)?;
            }
            Ok(Destination { tensor, torch })
        };
        import().map_err(|failure| explain(value.py(), failure, "receive into", name))
    }

    /// Views a tensor that has just been allocated for `spec`: by torch on `stream`, or by CuPy.
    pub fn fresh(
        &mut self,
        spec: &TensorSpec,
        tensor: &Bound<'py, PyAny>,
        stream: Option<usize>,
    ) -> Fallible<TensorMut> {
        let Some(stream) = stream else { return Ok(self.destination(spec.name(), tensor)?.tensor) };
        let layout = Torch::required(self.py)?.layout(tensor)?;
        // SAFETY: the stream is torch's, and the layout is the tensor's.
        unsafe {
            let raw = layout.raw().stream(self.torch_stream(stream));
            Ok(Hold::Unseen(Keep::new(tensor.clone())).into_destination(raw)?)
        }
    }

    /// Other libraries than torch have made the default stream wait for their own.
    fn stream_of(&mut self, layout: &Layout, origin: Origin) -> PyResult<Stream> {
        let (Device::Cuda(ordinal), Origin::Torch) = (layout.device, origin) else {
            return Ok(Stream::DEFAULT);
        };
        if let Some(&(_, known)) = self.streams.iter().find(|(device, _)| *device == layout.device)
        {
            return Ok(known);
        }
        let handle = GPU.get(self.py, "current_stream")?.call1((ordinal,))?.extract()?;
        // SAFETY: it comes from torch.
        let stream = unsafe { self.torch_stream(handle) };
        self.streams.push((layout.device, stream));
        Ok(stream)
    }

    /// # Safety
    ///
    /// `handle` must be one of torch's streams.
    unsafe fn torch_stream(&self, handle: usize) -> Stream {
        // SAFETY: torch uses the primary context, and never destroys its streams.
        let stream = unsafe { Stream::from_raw(handle) };
        if self.is_ordered { stream.ordered() } else { stream }
    }
}

fn find<'py>(value: &Bound<'py, PyAny>, to_write: bool, minds_lazy: bool) -> Fallible<Found<'py>> {
    let py = value.py();
    match find_plain(value, minds_lazy) {
        Ok(Some(found)) => return Ok(found),
        Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error.into()),
        // The long way either mends it or has a better error.
        Ok(None) | Err(_) => {}
    }
    let plain: Plain<'py> = FRAMEWORKS.get(py, "normalise")?.call1((value, to_write))?.extract()?;
    let origin = Origin::named(&plain.library);
    if plain.library == "numpy" {
        NumPy::if_installed(py)?;
    }
    let mut found = match plain.interface.as_str() {
        "torch" => in_torch(Torch::required(py)?, &plain.value)?,
        "buffer" => in_buffer(&plain.value, origin)?,
        _ => {
            let export = dlpack::take(&plain.value)?;
            if to_write {
                check_reaches_its_owner(&export, plain.is_writable)?;
            }
            let layout = dlpack::layout_of(&export)?;
            Found { layout, memory: Memory::Export(export), origin, is_constant: false }
        }
    };
    if let Some(name) = plain.dtype {
        let dtype = dtypes::named(&name).filter(|dtype| dtype.size() == found.layout.dtype.size());
        let text =
            || format!("{name} cannot travel: convert it with .astype(), or .view() its bytes");
        found.layout.dtype = dtype.ok_or_else(|| PyTypeError::new_err(text()))?;
    }
    Ok(Found { is_constant: plain.is_constant, ..found })
}

/// The short way, which runs no Python code, for what nearly every message holds.
fn find_plain<'py>(value: &Bound<'py, PyAny>, minds_lazy: bool) -> PyResult<Option<Found<'py>>> {
    let py = value.py();
    if NumPy::if_in_use(py).is_some_and(|numpy| value.get_type().is(&numpy.ndarray)) {
        return in_buffer(value, Origin::NumPy).map(Some);
    }
    match Torch::if_in_use(py).filter(|torch| torch.is_plain(value)) {
        Some(torch) if !(minds_lazy && torch.is_lazy(value)?) => in_torch(torch, value).map(Some),
        _ => Ok(None),
    }
}

fn in_torch<'py>(torch: &'static Torch, tensor: &Bound<'py, PyAny>) -> PyResult<Found<'py>> {
    let (layout, memory) = (torch.layout(tensor)?, Memory::Torch(torch, tensor.clone()));
    Ok(Found { layout, memory, origin: Origin::Torch, is_constant: false })
}

fn in_buffer<'py>(value: &Bound<'py, PyAny>, origin: Origin) -> PyResult<Found<'py>> {
    let view = PyMemoryView::from(value)?;
    let layout = buffer::read(&view)?;
    Ok(Found { layout, memory: Memory::Buffer(view), origin, is_constant: false })
}

/// Fails unless what is written to an export may be written, and shows in its owner.
fn check_reaches_its_owner(export: &ImportedDlpack, is_known_writable: bool) -> PyResult<()> {
    let fault = match export {
        _ if export.flags().contains(DlpackFlags::IS_COPIED) => "it exports only a copy",
        ImportedDlpack::Legacy(_) if !is_known_writable => {
            "it does not say that it is writable, which takes DLPack 1.0"
        }
        _ => return Ok(()),
    };
    Err(PyTypeError::new_err(format!("{fault}: receive without `into`")))
}

fn split_view<'py>(value: &Bound<'py, PyAny>) -> PyResult<(Bound<'py, PyAny>, View)> {
    static PAGES: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    if let Ok(flat) = value.cast_exact::<Flat>() {
        return Ok((flat.get().0.bind(value.py()).clone(), View::Flat));
    }
    if !value.get_type().is(PAGES.import(value.py(), "tensorduct._message", "Pages")?) {
        return Ok((value.clone(), View::AsItIs));
    }
    let py = value.py();
    let packed = value.getattr(intern!(py, "_packed"))?;
    let ids = packed.cast::<PyBytes>()?.as_bytes().as_chunks().0.iter();
    let ids = ids.map(|&id| u64::from_ne_bytes(id) as usize).collect();
    let pages = View::Pages(value.getattr(intern!(py, "dim"))?.extract()?, ids);
    Ok((value.getattr(intern!(py, "cache"))?, pages))
}

/// Names the key. Whatever a library raises about a tensor becomes a `TypeError`.
fn explain(py: Python<'_>, failure: Failure, verb: &str, name: &str) -> Failure {
    match failure {
        Failure::Engine(error) => error.context(format_args!("cannot {verb} '{name}'")).into(),
        Failure::Python(error)
            if error.is_instance_of::<PyException>(py)
                && !error.is_instance_of::<PyMemoryError>(py) =>
        {
            let text = format!("cannot {verb} '{}': {}", name.escape_debug(), error.value(py));
            PyTypeError::new_err(text).into()
        }
        interruption => interruption,
    }
}
