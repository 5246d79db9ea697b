from tests.fetch.driver import BODY, fetch, reasons


def cookies(server):
    return [(request.path, request.headers["Cookie"]) for request in server.requests]


def test_a_cookie_comes_back_within_its_row_and_no_further(web):
    def gate(request):
        if request.headers["Cookie"]:
            request.reply(BODY, headers={"Set-Cookie": "late=1"})
        else:
            values = ["id=a+b/c==; Path=/; HttpOnly; SameSite=Lax", 'q="x y"']
            request.reply(b"", 302, [("Location", request.target), *(("Set-Cookie", value) for value in values)])

    assert fetch([web.route("/a", gate)] * 2, thread_count=1) == [BODY] * 2
    assert cookies(web) == [("/a", None), ("/a", 'id=a+b/c==; q="x y"')] * 2


def test_a_cookie_goes_only_where_it_belongs(web, dns):
    values = ["own=1", "shared=1; Domain=a.test", "foreign=1; Domain=b.test", "safe=1; Secure", "deep=1; Path=/deep"]
    values.append("old=1; Max-Age=0")
    web.add("/1", b"", 302, [("Location", web.url("/2", "b.test")), *(("Set-Cookie", value) for value in values)])
    web.add("/2", b"", 302, {"Location": web.url("/3", "cdn.a.test")})
    web.add("/3", b"", 302, {"Location": web.url("/4", "a.test")})
    web.add("/4", BODY)
    assert fetch([web.url("/1", "a.test")], dns_servers=dns.address, header="a.test=cookie: mine=1") == [BODY]
    assert cookies(web) == [("/1", "mine=1"), ("/2", None), ("/3", "shared=1"), ("/4", "mine=1; own=1; shared=1")]


def test_a_malformed_cookie_costs_no_row(web):
    web.add("/image", BODY)
    values = [
        "",
        "=",
        "a=\udcff\udcfe",
        "caf\xe9=\u732b",
        'a="\\012x: y"',
        "a=b; Expires=never; Max-Age=x",
        "a=" + "b" * 9000,
    ]
    urls = [web.add(f"/{n}", b"", 302, {"Location": "/image", "Set-Cookie": value}) for n, value in enumerate(values)]
    assert reasons(fetch(urls)) == ["ok"] * len(urls)
