//! GPU receive memory from torch's allocator, so that torch can count it and reuse it.

use pyo3::{prelude::*, types::PyTuple};
use tensorduct::{Device, RawTensor, TensorMut, TensorSpec};

use super::arrived::Arrival;
use crate::{
    error::{Fallible, invalid},
    process::Process,
    tensor::{Importer, helper},
};

#[derive(Default)]
pub struct TorchMemory {
    /// `None` leaves the choice of GPU to torch.
    pub ordinal: Option<u32>,
    /// Stands in for `_frameworks.allocate_cuda`.
    pub allocate: Option<Py<PyAny>>,
}

type Allocated = Vec<(TensorMut, Py<PyAny>)>;

impl TorchMemory {
    /// If any tensor is bound for a GPU that torch can use, gives a destination for each of the
    /// message's, and fills in what they will arrive as.
    pub fn make_room(
        &self,
        specs: &[TensorSpec],
        device: Option<Device>,
        pipe: &tensorduct::Pipe,
        arrivals: &mut Vec<(String, Arrival)>,
    ) -> Fallible<Option<Vec<TensorMut>>> {
        let on_gpu = |spec: &TensorSpec| !device.unwrap_or(spec.device()).is_cpu();
        if !specs.iter().any(on_gpu) || specs.iter().any(|spec| spec.dtype().name().is_none()) {
            return Ok(None);
        }
        let wanted = specs.iter().filter(|spec| on_gpu(spec) && spec.tied_to().is_none());
        let allocated = Process::current().attach(|py| self.ask_torch(py, wanted))?;
        let Some(mut allocated) = allocated.map(Vec::into_iter) else { return Ok(None) };

        let mut rooms: Vec<TensorMut> = Vec::with_capacity(specs.len());
        for spec in specs {
            let (room, arrival) = if let Some(first) = spec.tied_to() {
                // SAFETY: the message ties the two.
                (unsafe { twin_of(&rooms[first]) }?, Arrival::Tied(first))
            } else if on_gpu(spec) {
                let (room, object) = allocated.next().ok_or_else(|| invalid("too few tensors"))?;
                (room, Arrival::Object(object))
            } else {
                let room = pipe.context().alloc(spec.dtype(), spec.shape(), Device::Cpu)?;
                // SAFETY: it is new and writable, and Python gets it only after the read.
                unsafe { (twin_of(&room)?, Arrival::of(room.freeze(), None, true)) }
            };
            rooms.push(room);
            arrivals.push((spec.name().to_owned(), arrival));
        }
        Ok(Some(rooms))
    }

    fn ask_torch<'a>(
        &self,
        py: Python<'_>,
        wanted: impl Iterator<Item = &'a TensorSpec>,
    ) -> Fallible<Option<Allocated>> {
        let layout = |spec: &TensorSpec| Ok((spec.dtype().name(), PyTuple::new(py, spec.shape())?));
        let layouts = wanted.map(layout).collect::<PyResult<Vec<_>>>()?;
        let allocate = match &self.allocate {
            Some(allocate) => allocate.bind(py).clone(),
            None => helper(py, "allocate_cuda")?,
        };
        let given: Option<(Vec<Bound<'_, PyAny>>, usize)> =
            allocate.call1((self.ordinal, layouts))?.extract()?;
        let Some((objects, stream)) = given else { return Ok(None) };
        let importer = Importer::new(py, Process::current(), false);
        let view = |object| Ok((importer.fresh(&object, stream)?, object.unbind()));
        objects.into_iter().map(view).collect::<Fallible<_>>().map(Some)
    }
}

/// A second view of contiguous memory, to receive into.
///
/// # Safety
///
/// Until the read is over, `room` may be used only for a tensor that is tied to the twin's.
unsafe fn twin_of(room: &TensorMut) -> tensorduct::Result<TensorMut> {
    let raw = RawTensor::new(room.as_ptr(), room.dtype(), room.shape());
    let raw = raw.device(room.device()).stream(room.stream());
    // SAFETY: the owner is the memory's, and the caller vouches for the rest.
    unsafe { TensorMut::from_raw(raw, room.inspect_region(|region| region.owner().clone())) }
}
