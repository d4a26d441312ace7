//! Simulates network links that lose every packet, without needing any privileges.
//!
//! A socket whose minimum time to live is higher than any packet's is *deaf*: the kernel drops
//! everything that arrives for it. TCP then behaves as it does on a real network. The sender hears
//! nothing, retransmits less and less often, and delivers the old bytes once the link is back.
//!
//! A server connects from the loopback address 127.1.H.L, where H and L are the bytes of its RPC
//! port. So each end of a connection can tell which machine is at the other.

use std::fs;
use std::net::Ipv4Addr;
use std::sync::Mutex;

use freshet_machine::MachineSettings;
use libc::{AF_INET, c_int, sockaddr, sockaddr_in, socklen_t};

use crate::active_settings;

const ADDRESS_BYTES: socklen_t = size_of::<sockaddr_in>() as socklen_t;
const CALLERS: [u8; 2] = [127, 1];
const HIGHEST_TTL: c_int = 255;

/// Held from reading the settings until they are applied to a socket, so that old settings never
/// overwrite newer ones.
static APPLYING_CUTS: Mutex<()> = Mutex::new(());

/// The sockets that were made deaf, each with the number of packets that it had dropped by then.
#[derive(Default)]
pub struct DropCounters(Vec<(c_int, u32)>);

impl DropCounters {
    pub fn have_risen(&self) -> bool {
        let mut sockets = self.0.iter();
        sockets.any(|(socket, before)| packets_dropped(*socket) > *before)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn connect(socket: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    let _applying = APPLYING_CUTS.lock();
    // SAFETY: our caller passes an address, whose family tells its type.
    let target = unsafe {
        (c_int::from((*address).sa_family) == AF_INET).then(|| *address.cast::<sockaddr_in>())
    };
    if let (Some(target), Some(active)) = (target, active_settings()) {
        let MachineSettings {
            port, cut_links, ..
        } = &active.settings;
        bind_source_address(socket, *port, target);
        // A TCP handshake needs both directions, so a cut in either one blocks it.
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
        apply_cuts(socket);
    }
    socket
}

pub fn cut_open_sockets() -> DropCounters {
    let files = fs::read_dir("/proc/self/fd").expect("/proc is mounted");
    let files = files.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let deaf = files.filter(|file| apply_cuts(*file));
    DropCounters(
        deaf.map(|socket| (socket, packets_dropped(socket)))
            .collect(),
    )
}

/// Makes a socket deaf if the link from its peer is cut, and returns whether it is. A file that is
/// not a socket is left alone.
fn apply_cuts(socket: c_int) -> bool {
    let _applying = APPLYING_CUTS.lock();
    let is_cut = |peer| {
        active_settings().is_some_and(|active| {
            active
                .settings
                .cut_links
                .contains(&(peer, active.settings.port))
        })
    };
    let is_deaf = peer_of(socket).is_some_and(is_cut);
    set_deaf(socket, is_deaf);
    is_deaf
}

fn bind_source_address(socket: c_int, port: u16, mut address: sockaddr_in) {
    let ([a, b], [c, d]) = (CALLERS, port.to_be_bytes());
    address.sin_addr.s_addr = u32::from(Ipv4Addr::new(a, b, c, d)).to_be();
    address.sin_port = 0;
    // SAFETY: `address` has the size that is passed.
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
    // SAFETY: `value` points to `length` bytes.
    unsafe { libc::setsockopt(socket, libc::IPPROTO_IP, libc::IP_MINTTL, value, length) };
}

/// The number of packets that the kernel has dropped for a socket, or zero if it is closed.
fn packets_dropped(socket: c_int) -> u32 {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    let mut figures = [0u32; DROPS + 1];
    let mut length = size_of_val(&figures) as socklen_t;
    let value = figures.as_mut_ptr().cast();
    // SAFETY: the kernel writes no more than `length` bytes to `value`.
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
