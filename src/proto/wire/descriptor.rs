//! Decodes the payload of a `Message` frame.

use std::sync::{Arc, LazyLock, OnceLock};

use bytes::Bytes;
use compact_str::CompactString;
use foldhash::HashSet;
use smallvec::SmallVec;

use super::{Body, Decoder, Part, body::decode_place};
use crate::{
    DType, Device, Error, ErrorKind, MAX_RANK, Message, Result, Tensor, TensorMut, TensorSpec,
    limits::PipeLimits, proto::violation,
};

/// The inline bytes of one message. It keeps the frame short enough not to hold up other lanes.
pub(super) const INLINE_MESSAGE: usize = 64 << 10;

/// About what a waiting message, and each tensor of it, take in the receiver's memory.
const BOOKKEEPING: usize = 256;

/// The bytes that describe a scalar with no name.
const SHORTEST_DESCRIPTION: usize = 7;

/// A descriptor is used again for the next message, and keeps room for this many.
const MOST_KEPT_SPECS: usize = 4;

/// Where a tensor's bytes are.
pub(super) mod carriage {
    /// Straight after its description. An empty tensor has none.
    pub const INLINE: u8 = 0;
    pub const BODY: u8 = 1;
    /// They are those of an earlier tensor.
    pub const TIED: u8 = 2;
}

pub(super) mod device_code {
    pub const CPU: u8 = 0;
    pub const CUDA: u8 = 1;
}

/// Stands in for a tensor whose values are not in the descriptor.
static ABSENT: LazyLock<Tensor> =
    LazyLock::new(|| Tensor::from_vec(Vec::<u8>::new(), [0]).expect("the shape fits"));

#[inline]
pub(super) fn cost(payload_len: usize, tensors: usize) -> usize {
    payload_len + BOOKKEEPING * (1 + tensors)
}

#[inline]
pub(super) fn repeated_name(message: &Message) -> Option<&str> {
    if message.len() < 2 { None } else { find_repeated_name(message) }
}

fn find_repeated_name(message: &Message) -> Option<&str> {
    let mut seen = HashSet::with_capacity_and_hasher(message.len(), Default::default());
    message.tensors().map(|(name, _)| name).find(|name| !seen.insert(*name))
}

/// The header of a remote procedure call, which travels beside a message.
pub type Envelope = SmallVec<[u8; 32]>;

/// A message as it first arrives.
#[derive(Debug, Default)]
pub struct Descriptor {
    /// It has every name, and an empty tensor in place of each that did not come inline.
    pub message: Message,
    pub envelope: Envelope,
    /// Whether some tensors are such stand-ins. If not, `message` is what the user gets, and the
    /// specs are made only on demand.
    pub has_gaps: bool,
    specs: Vec<TensorSpec>,
    specs_on_demand: OnceLock<Vec<TensorSpec>>,
    pub inline_len: usize,
    pub body: Option<Arc<Body>>,
    pub cost: usize,
}

impl Descriptor {
    /// The largest payload that an end with these limits takes.
    #[inline]
    pub fn largest_payload(limits: &PipeLimits) -> usize {
        limits.descriptor_bytes + INLINE_MESSAGE
    }

    pub fn specs(&self) -> &[TensorSpec] {
        match self.has_gaps {
            true => &self.specs,
            false => self.specs_on_demand.get_or_init(|| specs_of(&self.message).collect()),
        }
    }

    /// For each position, the values if they came inline and are not empty.
    pub fn inline(&self) -> impl Iterator<Item = Option<&Tensor>> {
        self.message
            .tensors()
            .map(|(_, tensor)| Some(tensor).filter(|tensor| tensor.byte_len() > 0))
    }

    /// Once the values are in their places, ties tensors, and has `empty` make those with no bytes.
    #[inline]
    pub fn complete(&mut self, empty: impl Fn(&TensorSpec) -> Result<Tensor>) -> Result<()> {
        if !self.has_gaps {
            self.specs.extend(specs_of(&self.message));
        }
        let tensors = &mut self.message.contents_mut().tensors;
        for (position, spec) in self.specs.iter().enumerate() {
            tensors[position].1 = match spec.tied_to() {
                Some(earlier) => tensors[earlier].1.clone(),
                None if spec.byte_len > 0 => continue,
                None => empty(spec)?,
            };
        }
        Ok(())
    }

    /// Takes the message, and leaves the descriptor empty.
    #[inline]
    pub fn take_whole(&mut self) -> Message {
        self.envelope.clear();
        if self.specs_on_demand.get().is_some() {
            self.specs_on_demand.take();
        }
        if !self.specs.is_empty() {
            self.specs.clear();
            self.specs.shrink_to(MOST_KEPT_SPECS);
        }
        (self.inline_len, self.has_gaps, self.body) = (0, false, None);
        std::mem::take(&mut self.message)
    }

    /// Decodes a payload into a descriptor that is still empty, and gives its lane.
    #[inline]
    pub fn unpack(&mut self, payload: &[u8], limits: &PipeLimits) -> Result<u32> {
        let (lane, rest) =
            payload.split_first_chunk().ok_or_else(|| violation("an empty message"))?;
        let input = &mut Decoder(rest);
        let (meta, hints, envelope) = (input.integer()?, input.integer()?, input.integer()?);
        let count = input.integer()?;
        if count > limits.tensors || count > payload.len() / SHORTEST_DESCRIPTION {
            return Err(violation(format_args!("a message of {count} tensors")));
        }
        let contents = self.message.contents_mut();
        if meta > 0 {
            contents.meta = Bytes::copy_from_slice(input.bytes(meta)?);
        }
        if hints > 0 {
            contents.hints = Bytes::copy_from_slice(input.bytes(hints)?);
        }
        if envelope > 0 {
            self.envelope.extend_from_slice(input.bytes(envelope)?);
        }
        contents.tensors.reserve_exact(count);
        self.cost = cost(payload.len(), count);
        let mut parts = SmallVec::new();
        for _ in 0..count {
            self.unpack_tensor(input, &mut parts)?;
        }
        let total =
            parts.iter().fold(self.inline_len, |total, part| total.saturating_add(part.len));
        if total > limits.message_bytes {
            return Err(violation(format_args!("a message of {total} B")));
        }
        if repeated_name(&self.message).is_some() {
            return Err(violation("two tensors of one name"));
        }
        if !parts.is_empty() {
            let identify = |device| match decode_place(input)? {
                place if place.device == device => Ok(place),
                _ => Err(violation("a body's devices are not its tensors'")),
            };
            self.body = Some(Arc::new(Body::new(parts, identify).map_err(as_violation)?));
        }
        Ok(u32::from_le_bytes(*lane))
    }

    #[inline(always)]
    fn unpack_tensor(
        &mut self,
        input: &mut Decoder<'_>,
        parts: &mut SmallVec<[Part; 1]>,
    ) -> Result<()> {
        let (name_len, code, bits) = (input.integer()?, input.byte()?, input.byte()?);
        let lanes = input.integer()?.try_into().map_err(violation)?;
        let dtype = DType::from_dlpack(code, bits, lanes).map_err(violation)?;
        let device = match input.byte()? {
            device_code::CPU => Device::Cpu,
            device_code::CUDA => Device::Cuda(input.integer()?.try_into().map_err(violation)?),
            _ => return Err(violation("an unknown kind of device")),
        };
        let carriage = input.byte()?;
        let tied_to: Option<u32> =
            if carriage == carriage::TIED { Some(input.value()?) } else { None };
        let rank = usize::from(input.byte()?);
        if rank > MAX_RANK {
            return Err(violation(format_args!("a tensor of {rank} dimensions")));
        }
        let name = str::from_utf8(input.bytes(name_len)?).map_err(violation)?;
        let (mut few, mut many);
        let shape = if rank <= 4 {
            few = [0; 4];
            &mut few[..rank]
        } else {
            many = [0; MAX_RANK];
            &mut many[..rank]
        };
        for extent in &mut *shape {
            *extent = input.integer()?;
        }
        let byte_len = dtype.byte_len(shape).map_err(violation)?;

        let is_inline = carriage == carriage::INLINE && device.is_cpu();
        if self.has_gaps || !is_inline {
            let (name, shape) = (CompactString::new(name), SmallVec::from_slice(shape));
            let spec = TensorSpec { name, dtype, shape, device, byte_len, tied_to };
            self.add_spec(spec, carriage, parts)?;
        }
        let tensors = &mut self.message.contents_mut().tensors;
        if is_inline {
            self.inline_len += byte_len;
            push_copy(tensors, name, input.bytes(byte_len)?, dtype, shape)?;
        } else {
            tensors.extend(self.specs.last().map(|spec| (spec.name.clone(), ABSENT.clone())));
        }
        Ok(())
    }

    /// Notes the next tensor of a message that has gaps, and where its bytes will come from.
    fn add_spec(
        &mut self,
        spec: TensorSpec,
        carriage: u8,
        parts: &mut SmallVec<[Part; 1]>,
    ) -> Result<()> {
        let specs = &mut self.specs;
        if !std::mem::replace(&mut self.has_gaps, true) {
            specs.reserve_exact(self.message.contents().tensors.capacity());
            specs.extend(specs_of(&self.message));
        }
        let TensorSpec { dtype, ref shape, device, byte_len: len, tied_to, .. } = spec;
        let is_twin = |other: &TensorSpec| {
            (other.tied_to, other.dtype, other.device, &other.shape) == (None, dtype, device, shape)
        };
        match (carriage, tied_to) {
            (carriage::INLINE, _) if len == 0 || device.is_cpu() => {}
            (carriage::BODY, _) if len > 0 => {
                parts.push(Part { device, len, position: specs.len() })
            }
            (_, Some(earlier)) if specs.get(earlier as usize).is_some_and(is_twin) => {}
            _ => return Err(violation("a tensor's bytes are not where they can be")),
        }
        specs.push(spec);
        Ok(())
    }
}

/// Nothing can fail once the tensor exists, so it is built in its place, and never moved.
#[inline(never)]
fn push_copy(
    tensors: &mut Vec<(CompactString, Tensor)>,
    name: &str,
    bytes: &[u8],
    dtype: DType,
    shape: &[usize],
) -> Result<()> {
    let name = CompactString::new(name);
    assert!(tensors.len() < tensors.capacity(), "`unpack` has made room for every tensor");
    tensors.push((name, TensorMut::copy_from_bytes(bytes, dtype, shape)?.freeze()));
    Ok(())
}

fn specs_of(message: &Message) -> impl Iterator<Item = TensorSpec> {
    message.contents().tensors.iter().map(|(name, tensor)| TensorSpec::of(name, tensor))
}

fn as_violation(error: Error) -> Error {
    if error.kind() == ErrorKind::Protocol { error } else { violation(error) }
}
