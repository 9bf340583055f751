mod backends;
mod builder;
mod defaults;
mod shared;

use std::{fmt, io, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;

#[cfg(feature = "fuzzing")]
pub(crate) use self::backends::split_url;
pub use self::builder::{Allocator, ContextBuilder};
pub(crate) use self::{
    backends::Backends,
    shared::{Settings, Shared, Task},
};
use crate::{
    BackendKind, BackendStatus, DType, Device, Error, ErrorKind, Listener, Pipe, Result, Stream,
    Tensor, TensorMut,
    backend::{RegionsMut, Runtime},
    engine::{BASIC, Devices, INLINE},
    pipe, setup,
};

/// Owns back ends, limits, memory pools and background threads, and makes listeners and pipes.
///
/// One is enough for a process. It is cheap to clone, and its threads end once every clone,
/// listener and pipe has gone. A forked child must make its own.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Shared>);

impl Context {
    /// Makes a context with the default settings, and those in the environment.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts to configure a context.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    fn start(settings: Settings, backends: Backends, devices: Devices) -> Result<Self> {
        Shared::start(settings, backends, devices)
            .map(Self)
            .map_err(|error| error.context("start a context"))
    }

    /// Listens at `tcp://host:port`, `shm://name`, `ibv://host:port` or `quic://host:port`. Port 0
    /// and an empty name pick a free one: see [`Listener::url`].
    ///
    /// An address beyond loopback needs a [token](ContextBuilder::token), mutual TLS or
    /// [`insecure`](ContextBuilder::insecure).
    pub async fn listen(&self, url: impl AsRef<str>) -> Result<Listener> {
        let url = url.as_ref();
        let listening = self.0.run(Listener::bind(self.clone(), url.to_owned()));
        listening.await.map_err(|error| error.context(format_args!("listen at {}", url.trim())))
    }

    /// Dials a listener once. It returns when the handshake is done, whether or not the other end
    /// has called `accept`. Cancel-safe.
    pub async fn connect(&self, url: impl AsRef<str>) -> Result<Pipe> {
        let url = url.as_ref();
        self.dial(url).await.map_err(|error| dial_error(url, &error))
    }

    /// Dials until somebody listens or `timeout` has passed, so that start-up order is free.
    pub async fn connect_within(&self, url: impl AsRef<str>, timeout: Duration) -> Result<Pipe> {
        let (url, last_error) = (url.as_ref(), Mutex::new(None::<Error>));
        let dialling = async {
            let mut pause = Duration::from_millis(5);
            loop {
                match self.dial(url).await {
                    Err(error) if may_pass(&error) => *last_error.lock() = Some(error),
                    outcome => return outcome,
                }
                self.0.runtime.sleep(pause).await;
                pause = (pause * 2).min(Duration::from_millis(200));
            }
        };
        let too_late = || {
            let last =
                last_error.lock().as_ref().map(|error| format!(": {error}")).unwrap_or_default();
            ErrorKind::Timeout.because(format_args!("no connection within {timeout:?}{last}"))
        };
        self.0.within(timeout, dialling, too_late).await.map_err(|error| dial_error(url, &error))
    }

    async fn dial(&self, url: &str) -> Result<Pipe> {
        self.0.run(setup::dial(self.clone(), url.to_owned())).await
    }

    /// Allocates a tensor from the context's pools. It holds whatever was last stored there.
    pub fn alloc(
        &self,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        device: Device,
    ) -> Result<TensorMut> {
        self.0.check_process()?;
        self.0.devices.alloc(dtype, shape.as_ref(), device, Stream::DEFAULT)
    }

    /// Copies a tensor into one of the same dtype and shape, on any device and in any layout. The
    /// copy follows the work queued on both tensors' streams.
    pub async fn copy(&self, source: &Tensor, destination: TensorMut) -> Result<TensorMut> {
        self.0.check_process()?;
        if (source.dtype(), source.shape()) != (destination.dtype(), destination.shape()) {
            return Err(ErrorKind::Mismatch
                .because(format_args!("cannot copy {source:?} to {destination:?}")));
        }
        if source.byte_len() == 0 {
            return Ok(destination);
        }
        let devices = &self.0.devices;
        devices.resolver().check(&source.region())?;
        destination.inspect_region(|region| devices.resolver().check(region))?;
        let streams =
            [(source.device(), source.stream()), (destination.device(), destination.stream())];
        if let Some(fence) = devices.fence(streams.into_iter())? {
            fence.await?;
        }
        let (to, filled) = RegionsMut::open(vec![destination]);
        devices.copy(source.region().into(), to, &self.0.runtime).await?;
        Ok(filled.await.remove(0))
    }

    /// Makes a contiguous copy of a tensor on `device`.
    pub async fn to_device(&self, source: &Tensor, device: Device) -> Result<Tensor> {
        self.copy(source, self.alloc(source.dtype(), source.shape(), device)?)
            .await
            .map(TensorMut::freeze)
    }

    /// Says which back ends this machine can use, and why not the others. Whether one works with a
    /// given peer is in [`Pipe::paths`].
    pub fn backends(&self) -> Vec<BackendStatus> {
        let Shared { backends, devices, .. } = &*self.0;
        let not_built = || Err(ErrorKind::Unavailable.because("this build leaves it out"));
        let mut transports: Vec<_> =
            backends.transports.iter().map(|one| (one.name(), one.status())).collect();
        let mut channels = vec![
            (INLINE, Ok("small host tensors, inside the descriptor".into())),
            (BASIC, Ok("any host tensor, in chunks on the transport".into())),
        ];
        channels.extend(backends.channels.iter().map(|one| (one.name(), one.status())));
        channels.extend(devices.memories().map(|one| (one.staging_name(), one.status())));
        let staging = backends.staging.iter().map(|(_, name)| name);
        let all_channels: Vec<_> = defaults::CHANNEL_NAMES.iter().chain(staging).copied().collect();
        for (list, names) in
            [(&mut transports, defaults::TRANSPORT_NAMES), (&mut channels, &all_channels)]
        {
            for &name in names {
                if list.iter().all(|(other, _)| *other != name) {
                    list.push((name, not_built()));
                }
            }
        }
        let transports = transports.into_iter().map(|(name, status)| {
            BackendStatus::new(
                name,
                BackendKind::Transport,
                backends.allowed_transports.check(name).and(status),
            )
        });
        let channels = channels.into_iter().map(|(name, status)| {
            let allowed = if name == INLINE { Ok(()) } else { backends.check_channel(name, false) };
            BackendStatus::new(name, BackendKind::Channel, allowed.and(status))
        });
        transports.chain(channels).collect()
    }

    /// Lists the host and the visible GPUs, each with a description. It starts their drivers.
    pub fn devices(&self) -> Vec<(Device, String)> {
        let others =
            self.0.devices.memories().flat_map(|memory| memory.devices().unwrap_or_default());
        let host = (Device::Cpu, format!("{} cores", self.0.runtime.cores()));
        std::iter::once(host).chain(others.map(|(place, text)| (place.device, text))).collect()
    }

    /// Closes every pipe of this context, in both directions, and waits until the peers have what
    /// was sent or the close timeout has passed. Call it before the process exits, so that pipes
    /// which are closing in the background can finish.
    pub async fn close(&self) {
        if self.0.check_process().is_ok() {
            join_all(self.0.driver.connections().into_iter().map(pipe::abandon)).await;
        }
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }
}

/// Whether dialling again may work, once the other end has started.
fn may_pass(error: &Error) -> bool {
    use io::ErrorKind::*;
    matches!(
        error.io_kind(),
        Some(ConnectionRefused | ConnectionReset | WouldBlock | TimedOut)
            | Some(HostUnreachable | NetworkUnreachable)
    ) || matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost)
}

fn dial_error(url: &str, error: &Error) -> Error {
    error.context(format_args!("connect to {}", url.trim()))
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("name", &self.0.settings.name).finish_non_exhaustive()
    }
}
