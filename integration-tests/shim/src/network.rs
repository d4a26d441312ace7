//! Links that lose every packet, with no privileges.
//!
//! A socket that asks for a higher time to live than any packet has is *deaf*: the kernel drops all
//! that comes to it. TCP then does what it does on a real network. The sender hears nothing, sends
//! again less and less often, and delivers the old bytes once the link is back.
//!
//! A server calls from the loopback address 127.1.H.L, where H and L are the bytes of its RPC port.
//! So both ends of a connection can tell which machine is at the other.

use std::fs;
use std::net::Ipv4Addr;
use std::sync::Mutex;

use freshet_machine::Orders;
use libc::{AF_INET, c_int, sockaddr, sockaddr_in, socklen_t};

use crate::duty;

const ADDRESS_BYTES: socklen_t = size_of::<sockaddr_in>() as socklen_t;
const CALLERS: [u8; 2] = [127, 1];
const HIGHEST_TTL: c_int = 255;

/// Held from reading the orders until a socket obeys them, so that old orders never undo new ones.
static TUNING: Mutex<()> = Mutex::new(());

/// The sockets that were made deaf, each with the packets that it had dropped by then.
#[derive(Default)]
pub struct Losses(Vec<(c_int, u32)>);

impl Losses {
    pub fn have_risen(&self) -> bool {
        let mut sockets = self.0.iter();
        sockets.any(|(socket, before)| packets_dropped(*socket) > *before)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn connect(socket: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    let _tuning = TUNING.lock();
    // SAFETY: our caller passes an address, whose family tells its type.
    let target = unsafe {
        (c_int::from((*address).sa_family) == AF_INET).then(|| *address.cast::<sockaddr_in>())
    };
    if let (Some(target), Some(duty)) = (target, duty()) {
        let Orders {
            port, cut_links, ..
        } = &duty.orders;
        call_from(socket, *port, target);
        // A handshake needs both directions.
        let peer = machine_at(target);
        let links = [(peer, *port), (*port, peer)];
        set_deaf(socket, links.iter().any(|link| cut_links.contains(link)));
    }
    real!(connect(socket: c_int, address: *const sockaddr, length: socklen_t) -> c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn accept4(
    listener: c_int,
    address: *mut sockaddr,
    length: *mut socklen_t,
    flags: c_int,
) -> c_int {
    let socket = real!(accept4(listener: c_int, address: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int);
    if socket >= 0 {
        tune(socket);
    }
    socket
}

pub fn cut_open_sockets() -> Losses {
    let files = fs::read_dir("/proc/self/fd").expect("/proc is mounted");
    let files = files.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let deaf = files.filter(|file| tune(*file));
    Losses(
        deaf.map(|socket| (socket, packets_dropped(socket)))
            .collect(),
    )
}

/// Returns whether it is now deaf. It does nothing to a file that is not a socket.
fn tune(socket: c_int) -> bool {
    let _tuning = TUNING.lock();
    let is_cut =
        |peer| duty().is_some_and(|duty| duty.orders.cut_links.contains(&(peer, duty.orders.port)));
    let is_deaf = peer_of(socket).is_some_and(is_cut);
    set_deaf(socket, is_deaf);
    is_deaf
}

fn call_from(socket: c_int, port: u16, mut address: sockaddr_in) {
    let ([a, b], [c, d]) = (CALLERS, port.to_be_bytes());
    address.sin_addr.s_addr = u32::from(Ipv4Addr::new(a, b, c, d)).to_be();
    address.sin_port = 0;
    // SAFETY: the address has that size.
    let status = unsafe { libc::bind(socket, (&raw const address).cast(), ADDRESS_BYTES) };
    assert_eq!(status, 0, "all of 127.0.0.0/8 is loopback");
}

fn machine_at(address: sockaddr_in) -> u16 {
    match Ipv4Addr::from(u32::from_be(address.sin_addr.s_addr)).octets() {
        [a, b, c, d] if [a, b] == CALLERS => u16::from_be_bytes([c, d]),
        _ => u16::from_be(address.sin_port),
    }
}

fn peer_of(socket: c_int) -> Option<u16> {
    let mut length = ADDRESS_BYTES;
    // SAFETY: zeros are a valid address, and no more than its size is written to it.
    let (status, address) = unsafe {
        let mut address: sockaddr_in = std::mem::zeroed();
        let status = libc::getpeername(socket, (&raw mut address).cast(), &mut length);
        (status, address)
    };
    (status == 0 && c_int::from(address.sin_family) == AF_INET).then(|| machine_at(address))
}

fn set_deaf(socket: c_int, is_deaf: bool) {
    let ttl = if is_deaf { HIGHEST_TTL } else { 0 };
    let (value, length) = ((&raw const ttl).cast(), size_of_val(&ttl) as socklen_t);
    // SAFETY: the value has that size.
    unsafe { libc::setsockopt(socket, libc::IPPROTO_IP, libc::IP_MINTTL, value, length) };
}

/// Zero for a socket that has been closed.
fn packets_dropped(socket: c_int) -> u32 {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    let mut figures = [0u32; DROPS + 1];
    let mut length = size_of_val(&figures) as socklen_t;
    let value = figures.as_mut_ptr().cast();
    // SAFETY: no more than that size is written.
    unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            value,
            &mut length,
        )
    };
    figures[DROPS]
}
