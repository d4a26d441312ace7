//! The statements that show a cluster's nodes. Columns have Doris's names where Doris has them.

use freshet_types::schema::ColumnType;
use freshet_types::schema::ColumnType::{BigInt, Int};

use crate::context::StatementContext;
use crate::listing::{Listing, cells};

/// Flags are text columns too, since Doris shows them as `true` or `false`.
const TEXT: ColumnType = ColumnType::String;

pub fn frontends(context: &StatementContext<'_>) -> Listing {
    let mut listing = Listing::new(&[
        ("FrontendId", BigInt),
        ("Host", TEXT),
        ("RpcPort", Int),
        ("IsMaster", TEXT),
        ("Join", TEXT),
        ("Alive", TEXT),
        ("Version", Int),
        ("HttpPort", Int),
        ("QueryPort", Int),
    ]);
    let members = context.cluster.meta.members();
    for frontend in context.cluster.frontend_statuses() {
        let (host, port) = split(&frontend.address);
        let member = members.iter().find(|member| member.id == frontend.id);
        let ports = member.and_then(|member| member.ports);
        listing.push(cells![
            frontend.id,
            host,
            port,
            frontend.is_leader,
            frontend.is_voter,
            frontend.alive,
            frontend.version,
            ports.map(|it| it.http),
            ports.map(|it| it.query)
        ]);
    }
    listing
}

pub fn backends(context: &StatementContext<'_>) -> Listing {
    let mut listing = Listing::new(&[
        ("BackendId", BigInt),
        ("Host", TEXT),
        ("RpcPort", Int),
        ("HttpPort", Int),
        ("Alive", TEXT),
        ("SystemDecommissioned", TEXT),
        ("TabletNum", BigInt),
        ("Version", Int),
    ]);
    for backend in context.cluster.backend_statuses(&context.state) {
        let (host, port) = split(&backend.address);
        listing.push(cells![
            backend.id,
            host,
            port,
            backend.http_port,
            backend.alive,
            backend.decommissioned,
            backend.tablet_num,
            backend.version
        ]);
    }
    listing
}

fn split(address: &str) -> (&str, &str) {
    address
        .rsplit_once(':')
        .expect("a node's address has a port")
}
