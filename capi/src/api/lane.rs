//! Sending and receiving.
//!
//! With no `td_wait`, these two skip [`crate::op`], which would add a fifth to the instructions of
//! a small message.

use std::{pin::pin, time::Duration};

use futures_util::FutureExt;
use tensorduct::{ErrorKind, Lane, Message, Receipt, Result, Sending, block_on};

use super::{descriptor::td_descriptor, message::td_message, pipe::td_lane};
use crate::{
    ffi::{Options, Out, guard, invalid, need, td_status},
    op::{Limit, made, operate_in_line, perform, td_wait},
};

/// How far a message must come for its send to end.
pub type td_until = u32;
/// Its tensors are no longer read, and may be changed. Within the window that needs no receive by
/// the peer. On an ordered stream, they may be changed by work that is queued there from now on.
pub const TD_RELEASED: td_until = 0;
/// It fits the window. Its tensors must stay as they are until their td_release.
pub const TD_QUEUED: td_until = 1;
/// The peer has received it.
pub const TD_DELIVERED: td_until = 2;

pub fn check_until(until: td_until) -> Result<()> {
    match until {
        TD_RELEASED | TD_QUEUED | TD_DELIVERED => Ok(()),
        other => Err(invalid(format_args!("{other} is not a td_until"))),
    }
}

/// Follows a message that has been queued. One that does not come far enough is withdrawn, so that
/// its tensors are the caller's again.
#[inline]
pub async fn follow(mut receipt: Receipt, until: td_until, limit: &Limit) -> Result<()> {
    let outcome = match until {
        TD_RELEASED => limit.bound(receipt.released()).await,
        TD_DELIVERED => limit.bound(&mut receipt).await,
        _ => Ok(()),
    };
    outcome.inspect_err(|_| receipt.cancel())
}

/// Sends a message, at the call and so in the order of the calls. After a timeout or a cancel, it
/// arrives whole or not at all, and its tensors may be changed.
#[unsafe(no_mangle)]
pub extern "C" fn td_send(
    lane: Option<&td_lane>,
    message: Option<&td_message>,
    until: td_until,
    wait: Options<td_wait>,
) -> td_status {
    let start = || {
        let (lane, message) = (&need(lane, "lane")?.lane, &need(message, "message")?.message);
        check_until(until).map(|()| lane.send_ref(message))
    };
    if wait.is_null() {
        return guard(|| send_blocking(start()?, until));
    }
    perform(wait, |limit| {
        let sending = start()?;
        Ok(async move { follow(limit.bound(sending).await?, until, &limit).await })
    })
}

#[inline]
fn send_blocking(sending: Sending, until: td_until) -> Result<()> {
    let mut work = pin!(async { follow(sending.await?, until, &Limit::default()).await });
    // Most sends need no waiting, and so nothing to wake.
    work.as_mut().now_or_never().unwrap_or_else(|| block_on(work))
}

/// Receives the next message into the library's memory. After the last, it ends with TD_CLOSED.
/// The timeout covers the wait for a message to begin. A handle's receives that do not block end
/// in the order of their calls.
#[unsafe(no_mangle)]
pub extern "C" fn td_recv(
    lane: Option<&td_lane>,
    message: Out<td_message>,
    wait: Options<td_wait>,
) -> td_status {
    if wait.is_null() {
        let receive = || block_on(need(lane, "lane")?.lane.recv());
        return guard(|| message.make(|| receive().map(td_message::new)));
    }
    operate_in_line(lane.map(|lane| &lane.receives), message, wait, |mut limit| {
        let lane = need(lane, "lane")?.lane.clone();
        Ok(async move {
            let message = match limit.take_timeout() {
                Some(timeout) => limit.bound(recv_within(&lane, timeout)).await,
                None => limit.bound(lane.recv()).await,
            };
            made(message.map(td_message::new))
        })
    })
}

async fn recv_within(lane: &Lane, timeout: Duration) -> Result<Message> {
    // A timer would take a millisecond to say as much.
    if timeout.is_zero() && lane.try_recv_descriptor()?.is_none() {
        return Err(ErrorKind::Timeout.because("no message has come"));
    }
    lane.recv_timeout(timeout).await
}

/// As td_recv, but gives only the descriptor, so that you can choose the memory or refuse.
#[unsafe(no_mangle)]
pub extern "C" fn td_recv_descriptor(
    lane: Option<&td_lane>,
    descriptor: Out<td_descriptor>,
    wait: Options<td_wait>,
) -> td_status {
    operate_in_line(lane.map(|lane| &lane.receives), descriptor, wait, |limit| {
        let lane = need(lane, "lane")?.lane.clone();
        Ok(async move { made(limit.bound(lane.recv_descriptor()).await.map(td_descriptor::new)) })
    })
}
