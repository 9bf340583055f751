//! Adapters and their protection domains.

use std::{
    ffi::{CStr, c_void},
    fmt, io,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;

use super::{
    abi::*,
    library::{Handle, Library, check, library},
};
use crate::fork::Birth;

/// An open adapter.
pub struct Device {
    name: String,
    birth: Birth,
    pub(super) library: &'static Library,
    pub(super) context: Handle<ibv_context>,
    pub(super) attributes: ibv_device_attr,
    /// The outcome of trying a memory window.
    pub(super) has_windows: OnceLock<bool>,
}

impl Device {
    /// The kernel's name for it, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether this process is a forked child of the one that opened it.
    pub fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }

    pub(super) fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context lives as long as `self`, and its table does not change.
        unsafe { &(*self.context.raw()).ops }
    }

    /// # Safety
    ///
    /// `entry` must be in a device list that has not been freed.
    unsafe fn open(library: &'static Library, entry: *mut c_void, name: &str) -> io::Result<Self> {
        // SAFETY: the caller vouches for the entry.
        let context = Handle::new(unsafe { (library.ibv_open_device)(entry) }, "open it")?;
        let (name, birth) = (name.to_owned(), Birth::here());
        let (attributes, has_windows) = Default::default();
        let mut device = Self { name, birth, library, context, attributes, has_windows };
        // SAFETY: the context is open, and the attributes have the header's size.
        let code =
            unsafe { (library.ibv_query_device)(device.context.raw(), &mut device.attributes) };
        check(code, "query it").map(|()| device)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: whatever was made from the context held this device, so it is gone.
            unsafe { (self.library.ibv_close_device)(self.context.raw()) };
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// A protection domain. A key works only on the queue pairs of the domain that it was made in.
#[derive(Debug)]
pub struct Domain {
    id: u64,
    device: Arc<Device>,
    pub(super) handle: Handle<c_void>,
}

impl Domain {
    /// Makes a domain of its own.
    pub fn new(device: &Arc<Device>) -> io::Result<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        // SAFETY: the context is open.
        let made = unsafe { (device.library.ibv_alloc_pd)(device.context.raw()) };
        let handle = Handle::new(made, "allocate a protection domain")?;
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Arc::new(Self { id, device: device.clone(), handle }))
    }

    /// A number that no other domain of this process has had.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The adapter.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if !self.device.is_inherited() {
            // SAFETY: whatever was made in the domain held it, so it is gone.
            unsafe { (self.device.library.ibv_dealloc_pd)(self.handle.raw()) };
        }
    }
}

/// An adapter's name, and the domain that the whole process shares on it or why it cannot be opened.
pub(super) type Opened = (String, io::Result<Arc<Domain>>);

/// Opens the adapters whose names are `wanted`, or finds them open.
pub(super) fn open_devices(mut wanted: impl FnMut(&str) -> bool) -> io::Result<Vec<Opened>> {
    let (library, mut count) = (library()?, 0);
    // SAFETY: `count` is writable.
    let list = unsafe { (library.ibv_get_device_list)(&mut count) };
    // A kernel without the verbs module gives null rather than an empty list.
    if list.is_null() {
        return Ok(Vec::new());
    }
    let mut opened = Vec::new();
    for index in 0..count as usize {
        // SAFETY: the list has `count` entries, each with a name, and is freed only below.
        let (entry, name) = unsafe {
            let entry = *list.add(index);
            (entry, CStr::from_ptr((library.ibv_get_device_name)(entry)).to_string_lossy())
        };
        if wanted(&name) {
            // SAFETY: as above.
            let domain = shared_domain(&name, || unsafe { Device::open(library, entry, &name) });
            opened.push((name.into_owned(), domain));
        }
    }
    // SAFETY: an open device outlives the list that it came from.
    unsafe { (library.ibv_free_device_list)(list) };
    // By length first, so that mlx5_10 follows mlx5_9.
    opened.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
    Ok(opened)
}

fn shared_domain(name: &str, open: impl FnOnce() -> io::Result<Device>) -> io::Result<Arc<Domain>> {
    static OPEN: Mutex<Vec<Weak<Domain>>> = Mutex::new(Vec::new());
    let first_listed = || {
        let alive: Vec<_> = OPEN.lock().iter().filter_map(Weak::upgrade).collect();
        alive.into_iter().find(|domain| domain.device.name == name && !domain.device.is_inherited())
    };
    if let Some(domain) = first_listed() {
        return Ok(domain);
    }
    // The lock is not held across `open`, which is slow: a fork meanwhile would leave it locked.
    let domain = Domain::new(&Arc::new(open()?))?;
    let mut list = OPEN.lock();
    list.retain(|domain| domain.strong_count() > 0);
    list.push(Arc::downgrade(&domain));
    drop(list);
    // Threads that opened the adapter together must agree, or each would register every block.
    Ok(first_listed().unwrap_or(domain))
}
