use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tensorduct::{
    DType, Device, DeviceKind, ErrorKind, RawTensor, Result, Stream, TensorMut,
    backend::{BoxFuture, DeviceId, Memory, Place, Region, Regions, RegionsMut, Runtime},
};
use tokio::sync::watch;

/// Added to a host address to make a device one, so that a host copy of device memory crashes.
const DEVICE_BIT: usize = 1 << 62;

/// One `cuda:0` for the whole process, in host memory that only this type can reach.
#[derive(Clone, Copy, Debug)]
pub struct FakeGpu;

#[derive(Default)]
struct State {
    allocations: Mutex<BTreeMap<usize, usize>>,
    is_stream_blocked: watch::Sender<bool>,
    failing_allocations: AtomicUsize,
    failing_copies: AtomicUsize,
    calls: AtomicUsize,
}

static STATE: LazyLock<State> = LazyLock::new(State::default);

impl FakeGpu {
    /// The only device.
    pub const DEVICE: Device = Device::Cuda(0);

    /// Keeps fences from resolving, as a slow kernel would, or lets them.
    pub fn block_stream(is_blocked: bool) {
        STATE.is_stream_blocked.send_replace(is_blocked);
    }

    /// Makes the next `count` allocations fail.
    pub fn fail_allocations(count: usize) {
        STATE.failing_allocations.store(count, Relaxed);
    }

    /// Makes the next `count` copies fail.
    pub fn fail_copies(count: usize) {
        STATE.failing_copies.store(count, Relaxed);
    }

    /// The bytes that are allocated.
    pub fn allocated() -> usize {
        STATE.allocations.lock().values().sum()
    }

    /// How many calls would have started a real driver.
    pub fn calls() -> usize {
        STATE.calls.load(Relaxed)
    }

    /// Writes to a contiguous device tensor at once, as a kernel on the user's stream would.
    pub fn run_kernel(tensor: TensorMut, kernel: impl FnOnce(&mut [u8])) {
        let (address, len) = (host_address(tensor.as_ptr() as usize), tensor.byte_len());
        assert!(tensor.is_contiguous() && tensor.device() == Self::DEVICE);
        // SAFETY: the unique tensor keeps these bytes of an `Allocation` alive.
        kernel(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) });
    }
}

pub(super) fn host_address(address: usize) -> usize {
    address & !DEVICE_BIT
}

fn take_one(counter: &AtomicUsize) -> bool {
    counter.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok()
}

struct Allocation(TensorMut);

impl Drop for Allocation {
    fn drop(&mut self) {
        STATE.allocations.lock().remove(&(self.0.as_ptr() as usize | DEVICE_BIT));
    }
}

impl Memory for FakeGpu {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Cuda
    }

    fn staging_name(&self) -> &'static str {
        "cuda-memcpy"
    }

    fn status(&self) -> Result<String> {
        Ok("a fake".into())
    }

    fn devices(&self) -> Result<Vec<(Place, String)>> {
        let place = Place { device: Self::DEVICE, id: self.identify(Self::DEVICE)? };
        Ok(vec![(place, "a fake".into())])
    }

    fn identify(&self, device: Device) -> Result<DeviceId> {
        STATE.calls.fetch_add(1, Relaxed);
        match device {
            Self::DEVICE => Ok([7; 16]),
            other => Err(ErrorKind::InvalidInput.because(format_args!("there is no {other}"))),
        }
    }

    fn resolve(&self, device: Device, extent: Range<usize>) -> Result<Range<usize>> {
        assert!(!extent.is_empty(), "an empty tensor's pointer was looked up");
        self.identify(device)?;
        match STATE.allocations.lock().range(..=extent.start).next_back() {
            Some((&start, len)) if extent.end <= start + len => Ok(start..start + len),
            _ => Err(ErrorKind::InvalidInput.because(format_args!("not memory of {device}"))),
        }
    }

    fn fence(&self, device: Device, _: Stream) -> Result<Option<BoxFuture<'static, Result<()>>>> {
        self.identify(device)?;
        let mut is_blocked = STATE.is_stream_blocked.subscribe();
        if !*is_blocked.borrow() && fastrand::bool() {
            return Ok(None);
        }
        Ok(Some(Box::pin(async move {
            is_blocked.wait_for(|is_blocked| !is_blocked).await.unwrap();
            Ok(())
        })))
    }

    fn alloc(&self, device: Device, len: usize, stream: Stream) -> Result<TensorMut> {
        assert!(len > 0, "an empty tensor reached the device");
        self.identify(device)?;
        if take_one(&STATE.failing_allocations) {
            return Err(ErrorKind::OutOfMemory.because("the fake device is full"));
        }
        let (allocation, shape) = (Allocation(TensorMut::zeros(DType::U8, [len])?), [len]);
        let address = allocation.0.as_ptr() as usize | DEVICE_BIT;
        STATE.allocations.lock().insert(address, len);
        let raw = RawTensor::new(address as *const u8, DType::U8, &shape);
        // SAFETY: the allocation is the owner, and nothing else refers to its bytes.
        unsafe { TensorMut::from_raw(raw.device(device).stream(stream), allocation) }
    }

    fn copy(
        &self,
        from: Regions,
        to: RegionsMut,
        runtime: &Runtime,
    ) -> BoxFuture<'static, Result<()>> {
        assert_eq!(from.len(), to.len());
        let devices = [only_device(&from), only_device(&to)];
        assert!(devices.contains(&Self::DEVICE), "a device copy between host regions");
        // Like a real copy, it goes on when its future is dropped.
        Box::pin(runtime.unblock(move || {
            if take_one(&STATE.failing_copies) {
                return Err(ErrorKind::Device.because("the fake copy failed"));
            }
            copy_runs(host_runs(&from), host_runs(&to));
            Ok(())
        }))
    }
}

fn only_device<Access>(regions: &Regions<Access>) -> Device {
    let device = regions.iter().next().expect("an empty copy").device();
    assert!(regions.iter().all(|region| region.device() == device), "a copy mixes devices");
    for region in regions.iter().filter(|_| !device.is_cpu()) {
        FakeGpu.resolve(device, region.extent()).expect("a copy of memory that was not checked");
    }
    device
}

fn host_runs<Access>(regions: &Regions<Access>) -> impl Iterator<Item = (usize, usize)> {
    regions.iter().flat_map(Region::runs).map(|(address, len)| (host_address(address), len))
}

fn copy_runs(
    from: impl Iterator<Item = (usize, usize)>,
    mut to: impl Iterator<Item = (usize, usize)>,
) {
    let (mut target, mut room) = (0, 0);
    for (mut source, mut left) in from {
        while left > 0 {
            if room == 0 {
                (target, room) = to.next().unwrap();
            }
            let len = left.min(room);
            // SAFETY: both runs lie in regions that the caller holds, the target's uniquely.
            unsafe { std::ptr::copy_nonoverlapping(source as *const u8, target as *mut u8, len) };
            (source, left, target, room) = (source + len, left - len, target + len, room - len);
        }
    }
}
