"""Finds the client's address behind the proxies that the operator trusts."""

from ipaddress import IPv4Address, IPv6Address, ip_address

from kvfence.settings import Networks

MAX_HOPS = 32


def client_address(peer: str | None, forwarded_for: str, trusted: Networks) -> str | None:
    """Each proxy appends its own peer, so the list is believed from the right, up to the first stranger."""
    address = _parsed(peer or "")
    for hop in reversed(forwarded_for.rsplit(",", MAX_HOPS)[-MAX_HOPS:]):
        if not (address and any(address in network for network in trusted) and (earlier := _parsed(hop.strip()))):
            break
        address, peer = earlier, str(earlier)
    return peer


def _parsed(text: str) -> IPv4Address | IPv6Address | None:
    """Some load balancers add the port. A zone is left out, since it can hold any text."""
    host = text[1:].partition("]")[0] if text.startswith("[") else text
    try:
        address = ip_address((host.partition(":")[0] if host.count(":") == 1 else host).partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
