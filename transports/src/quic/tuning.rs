//! quinn's defaults suit 100 Mbit/s across the internet. These suit fast links, short or long.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use quinn::{
    AckFrequencyConfig, ClientConfig, Connection, ConnectionIdGenerator, EndpointConfig,
    MtuDiscoveryConfig, ServerConfig, TransportConfig, congestion::BbrConfig,
};
use quinn_proto::RandomConnectionIdGenerator;
use tensorduct_core::{ErrorKind, Result};

use super::streams::{BLOCK, STREAMS};
use crate::address;

/// Long enough for several lost packets in a row on a slow path.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The most that is in flight each way, as for a lane by default: 13 Gbit/s at a round trip of
/// 40 ms. No stream then holds more than a block.
const LARGEST_WINDOW: u64 = (STREAMS * BLOCK) as u64;
/// Enough to keep both ends busy while a thread wakes, and little enough to stay in their caches.
const SMALLEST_WINDOW: u64 = 1 << 20;
/// A window has room for a round trip at 40 Gbit/s, which is more than a core encrypts.
const BYTES_PER_MICROSECOND: u64 = 5000;
/// All that a stranger can make us hold. It is plenty for the pipe's handshake.
const FIRST_WINDOW: u32 = 64 << 10;
/// Once this much has been read the handshake is over, and the window opens.
pub(super) const HANDSHAKE_BYTES: u64 = FIRST_WINDOW as u64 / 2;

/// What every path must carry.
const FIRST_DATAGRAM: u16 = 1200;
/// The most that UDP carries, over IPv6. What the path carries is found by probing.
const LARGEST_DATAGRAM: u16 = 65_527;
/// The most that one system call sends, as one packet or as several. It fits IPv4 and IPv6.
pub(super) const LARGEST_SEND: u16 = 65_000;

/// Each may hold 64 KiB of packets. Few stay in the cache until decrypted, and touch few pages.
pub(super) const DATAGRAMS_PER_READ: usize = 4;

/// Asked of the kernel, which grants no more than `net.core.rmem_max` and `wmem_max`.
pub(super) const SOCKET_BUFFER: usize = 16 << 20;

/// Where a connection's other end is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    Loopback,
    Network,
}

impl Reach {
    pub(super) fn of(peer: SocketAddr) -> Self {
        if address::is_exposed(peer) { Self::Network } else { Self::Loopback }
    }
}

pub(super) fn endpoint() -> EndpointConfig {
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(LARGEST_DATAGRAM).expect("the size is within QUIC's bounds");
    config.cid_generator(connection_ids);
    config
}

/// quinn's default ids have 24 random bits. A dialler that is told to retry under the id of an open
/// connection never gets an answer.
fn connection_ids() -> Box<dyn ConnectionIdGenerator> {
    Box::new(RandomConnectionIdGenerator::new(8))
}

pub(super) fn listener(mut config: ServerConfig, reach: Reach) -> Result<ServerConfig> {
    config
        .transport_config(transport(STREAMS as u32, reach)?)
        .max_incoming(1024)
        .incoming_buffer_size(16 << 10);
    Ok(config)
}

pub(super) fn dialler(mut config: ClientConfig, reach: Reach) -> Result<ClientConfig> {
    config.transport_config(transport(0, reach)?);
    Ok(config)
}

/// BBR keeps its rate under steady loss, but quinn calls its own experimental.
fn wants_bbr() -> Result<bool> {
    const VARIABLE: &str = "TENSORDUCT_QUIC_CONGESTION";
    let name = std::env::var_os(VARIABLE).unwrap_or_default();
    match name.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" | "cubic" => Ok(false),
        "bbr" => Ok(true),
        _ => Err(ErrorKind::InvalidInput
            .because(format_args!("{VARIABLE} is {name:?}: use cubic or bbr"))),
    }
}

/// `streams` is how many the peer may open.
fn transport(streams: u32, reach: Reach) -> Result<Arc<TransportConfig>> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(LARGEST_SEND).black_hole_cooldown(Duration::from_secs(1));
    if reach == Reach::Loopback {
        // quinn then tries the largest size at once. Its search would send a dozen probes of nearly
        // that size, whose padding the peer parses byte by byte.
        discovery.minimum_change(LARGEST_SEND - FIRST_DATAGRAM);
    }
    let mut acks = AckFrequencyConfig::default();
    acks.ack_eliciting_threshold(10u32.into()).max_ack_delay(Some(Duration::from_millis(1)));
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(streams.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        // quinn returns credit in eighths. With just a block's worth, the last of it would be
        // missing when the stream's turn came again, and each block would cost a round trip.
        .stream_receive_window((2 * BLOCK as u32).into())
        .receive_window(FIRST_WINDOW.into())
        .send_window(SMALLEST_WINDOW)
        // The streams are read in turn, so they are best sent in turn.
        .send_fairness(false)
        .initial_rtt(Duration::from_millis(30))
        .mtu_discovery_config(Some(discovery))
        .ack_frequency_config(Some(acks))
        // The pipe's heartbeats decide when a peer is lost.
        .max_idle_timeout(None);
    if wants_bbr()? {
        config.congestion_controller_factory(Arc::new(BbrConfig::default()));
    }
    Ok(Arc::new(config))
}

/// The shortest round trip is the link's own. The latest would count our queue, and so feed it.
fn window_for(shortest_round_trip: Duration) -> u64 {
    let microseconds = u64::try_from(shortest_round_trip.as_micros()).unwrap_or(u64::MAX);
    let on_the_wire = microseconds.saturating_mul(BYTES_PER_MICROSECOND);
    on_the_wire.saturating_add(SMALLEST_WINDOW).min(LARGEST_WINDOW)
}

pub(super) fn fit_receive_window(connection: &Connection) {
    let window = window_for(connection.stats().path.min_rtt);
    connection.set_receive_window((window as u32).into());
}

/// Queues little more than the path can carry, since an urgent frame waits behind all of it.
pub(super) fn fit_send_window(connection: &Connection) {
    let path = connection.stats().path;
    let wanted = path.cwnd.saturating_mul(2).max(SMALLEST_WINDOW);
    connection.set_send_window(wanted.min(window_for(path.min_rtt)));
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_busy_listeners_connection_ids_do_not_repeat() {
        let mut generator = connection_ids();
        let ids: HashSet<_> = (0..50_000).map(|_| generator.generate_cid()).collect();
        assert_eq!(ids.len(), 50_000);
    }

    #[test]
    fn the_window_follows_the_round_trip_within_its_bounds() {
        assert_eq!(window_for(Duration::ZERO), SMALLEST_WINDOW);
        assert_eq!(window_for(Duration::from_millis(2)), SMALLEST_WINDOW + 10_000_000);
        assert_eq!(window_for(Duration::MAX), LARGEST_WINDOW);
    }
}
