//! The `rdma` path by itself: registration, spreading, and the choice of ports.

use std::{
    sync::{Arc, Barrier},
    thread,
};

use bytes::Bytes;
use futures_util::future::join;
use tensorduct_channels::rdma::Rdma;
use tensorduct_conformance::{
    KIB, MIB, Role, Test, eventually, expect_mention, pattern,
    waiting::{drop_after, sleep_ms},
};
use tensorduct_core::{
    DType, ErrorKind, Result, TensorMut,
    backend::{Channel, Loan, Path, RegionsMut},
};
use tensorduct_sys::verbs::{Access, Port, Settings};

use crate::{
    guest::{in_process, packets_sent, with_windows},
    peers,
    stand_in::{Call, StandIn},
};

pub fn tests() -> Vec<Test> {
    vec![
        in_process("unequal", with_unequal_links, a_large_tensor_is_spread_by_the_links_speeds),
        Test::of(reading_begins_before_a_large_destination_is_all_registered),
        in_process("alone", |role| role, threads_that_open_an_adapter_together_share_its_domain),
        with_windows(a_pool_is_registered_once_and_other_memory_each_time),
        Test::of(memory_allocated_again_at_one_address_sends_its_new_contents),
        with_windows(memory_allocated_again_at_one_address_sends_its_new_contents),
        with_windows(a_dropped_fetch_gives_its_buffer_back_only_when_the_adapter_has_stopped),
        with_windows(each_end_uses_the_port_nearest_its_memory_and_flushes_after_reading),
    ]
}

pub async fn paths_of(sender: Rdma, receiver: Rdma) -> (Arc<dyn Path>, Arc<dyn Path>) {
    let (a, b) = peers::pair().await;
    let (a, b) = join(sender.open(a), receiver.open(b)).await;
    (a.unwrap(), b.unwrap())
}

pub async fn paths() -> (Arc<dyn Path>, Arc<dyn Path>) {
    paths_of(Rdma::new(), Rdma::new()).await
}

pub fn zeros(len: usize) -> TensorMut {
    TensorMut::zeros(DType::U8, [len]).unwrap()
}

/// Fills `tensor` with the pattern of `seed`, and lends it.
pub async fn lend(path: &dyn Path, seed: u64, mut tensor: TensorMut) -> Loan {
    pattern::fill(seed, tensor.as_bytes_mut().unwrap());
    path.lend(RegionsMut::open(vec![tensor]).0.freeze()).await.unwrap()
}

/// Returns the outcome, and the buffer once nothing can write to it.
pub async fn fetch(path: &dyn Path, ticket: &[u8], into: TensorMut) -> (Result<()>, Vec<u8>) {
    let (regions, reclaim) = RegionsMut::open(vec![into]);
    let outcome = path.fetch(Bytes::copy_from_slice(ticket), 0, regions).await;
    (outcome, reclaim.await[0].as_bytes_mut().unwrap().to_vec())
}

pub async fn expect(path: &dyn Path, loan: &Loan, seed: u64, into: TensorMut) {
    let (outcome, bytes) = fetch(path, loan.ticket(), into).await;
    outcome.unwrap();
    pattern::check(seed, &bytes);
}

fn with_unequal_links(role: Role) -> Role {
    let script = r#"for link in 0:400 1:200; do
            echo "${link#*:} Gb/sec" >/dev/shm/rate$link
            mount --bind /dev/shm/rate$link /sys/class/infiniband/rxe${link%:*}/ports/1/rate
        done
        exec "$0""#;
    role.wrap(["unshare", "--mount", "sh", "-ec", script])
}

async fn a_large_tensor_is_spread_by_the_links_speeds() {
    let ((sender, receiver), len) = (paths().await, 3 * MIB + 5);
    expect_mention(&receiver.detail(), "queue pairs: 2 with keys");
    let before = ["rxe0", "rxe1"].map(packets_sent);
    expect(&*receiver, &lend(&*sender, 1, zeros(len)).await, 1, zeros(len)).await;
    let after = ["rxe0", "rxe1"].map(packets_sent);
    for (port, share) in [2 * MIB, MIB].into_iter().enumerate() {
        assert!(
            after[port] - before[port] >= share / 4096,
            "{before:?} packets, and then {after:?}"
        );
    }
}

async fn reading_begins_before_a_large_destination_is_all_registered() {
    // Batches of 256 KiB.
    let destination = StandIn { worth_registering: 8 * KIB, ..StandIn::near("rxe0") };
    let (sender, receiver) = paths_of(StandIn::near("rxe0").channel(), destination.channel()).await;
    expect(&*receiver, &lend(&*sender, 1, zeros(MIB)).await, 1, zeros(MIB)).await;
    let mut sent_by_then = Vec::new();
    for call in destination.log.lock().iter() {
        if let Call::Register { access, packets, .. } = call {
            assert!(access.includes(Access::RELAXED));
            sent_by_then.push(*packets);
        }
    }
    assert_eq!(sent_by_then.len(), 4);
    assert!(sent_by_then[3] - sent_by_then[0] >= 256 * KIB / 4096, "{sent_by_then:?}");
}

async fn threads_that_open_an_adapter_together_share_its_domain() {
    let (start, settings) = (Barrier::new(4), Settings::from_env().unwrap());
    let open = || {
        start.wait();
        Port::discover(&settings).unwrap().remove(0)
    };
    for _ in 0..5 {
        let ports =
            thread::scope(|scope| [(); 4].map(|()| scope.spawn(open)).map(|it| it.join().unwrap()));
        let domains = ports.each_ref().map(|port| port.shared_domain().id());
        assert_eq!(domains, [domains[0]; 4]);
    }
}

async fn a_pool_is_registered_once_and_other_memory_each_time() {
    let (memory, pool) = (StandIn::near("rxe0"), peers::pool());
    for seed in 0..3 {
        // A second pipe finds the pool registered too.
        let (sender, receiver) = paths_of(memory.channel(), Rdma::new()).await;
        let loan = lend(&*sender, seed, pool.take(32 * KIB).unwrap()).await;
        expect(&*receiver, &loan, seed, zeros(32 * KIB)).await;
        assert_eq!(memory.take_log().len(), usize::from(seed == 0));
        drop(lend(&*sender, seed, zeros(32 * KIB)).await);
        assert_eq!(memory.take_log(), ["rxe0"]);
    }
}

async fn memory_allocated_again_at_one_address_sends_its_new_contents() {
    let ((sender, receiver), len) = (paths().await, 256 * KIB);
    let mut addresses = Vec::new();
    for seed in 0..6 {
        // A pool of its own, so that the pages are unmapped when the tensor goes.
        let (source, destination) = (peers::pool().take(len).unwrap(), zeros(len));
        addresses.push(source.as_ptr());
        expect(&*receiver, &lend(&*sender, seed, source).await, seed, destination).await;
        expect(&*receiver, &lend(&*sender, seed + 9, zeros(len)).await, seed + 9, zeros(len)).await;
    }
    addresses.sort();
    addresses.dedup();
    assert!(addresses.len() < 6, "no address came twice, so nothing was tested");
}

async fn a_dropped_fetch_gives_its_buffer_back_only_when_the_adapter_has_stopped() {
    let ((sender, receiver), pool, len) = (paths().await, peers::pool(), 2 * MIB);
    let loan = lend(&*sender, 1, zeros(len)).await;
    for polls in [1, 1, 2, 3] {
        let (regions, reclaim) = RegionsMut::open(vec![pool.take(len).unwrap()]);
        drop_after(polls, receiver.fetch(loan.ticket().clone(), 0, regions)).await;
        let mut buffer = reclaim.await.remove(0);
        pattern::fill(7, buffer.as_bytes_mut().unwrap());
        sleep_ms(100).await;
        pattern::check(7, buffer.as_bytes_mut().unwrap());
    }
    expect(&*receiver, &loan, 1, pool.take(len).unwrap()).await;
}

async fn each_end_uses_the_port_nearest_its_memory_and_flushes_after_reading() {
    for is_other_out_of_reach in [false, true] {
        let memory = |near| StandIn { is_other_out_of_reach, ..StandIn::near(near) };
        let (source, destination, len) = (memory("rxe0"), memory("rxe1"), 600 * KIB);
        let (sender, receiver) = paths_of(source.channel(), destination.channel()).await;

        // The first loan comes by the pair of ports that was proven at the start.
        let (outcome, _) =
            fetch(&*receiver, lend(&*sender, 1, zeros(len)).await.ticket(), zeros(len)).await;
        let expected = is_other_out_of_reach.then_some(ErrorKind::Device);
        assert_eq!(outcome.err().map(|error| error.kind()), expected);
        let crossing = "rxe1:1 RoCEv2 192.0.2.2 (GID 1) from RoCEv2 192.0.2.1";
        eventually(|| receiver.detail().contains(crossing).then_some(()).ok_or(receiver.detail()))
            .await;

        // The sender hears of the new route a moment after the receiver has proven it.
        for attempt in 0.. {
            drop((source.take_log(), destination.take_log()));
            let loan = lend(&*sender, 2, zeros(len)).await;
            let (outcome, bytes) = fetch(&*receiver, loan.ticket(), zeros(len)).await;
            assert_eq!(source.take_log(), ["rxe0"]);
            if destination.take_log() == ["rxe1", "flush"] {
                outcome.unwrap();
                pattern::check(2, &bytes);
                break;
            }
            assert!(attempt < 20, "the receiver never read through its nearest port");
        }
    }
}
