"""What a store's refusal means, in words that name the cause and never hold a key."""

import re

_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_NOT_S3 = "{endpoint} does not answer as an object store does: check AWS_ENDPOINT_URL"
# The library gives most of these one type, so its text must tell them apart. The first match holds.
_LASTING = {
    "NoSuchBucket": "{endpoint} has no bucket {bucket}: make it, or check the URL",
    "InvalidBucketName": "{bucket} cannot be a bucket's name: check the URL",
    "InvalidAccessKeyId": "{endpoint} does not know the access key: check AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "{endpoint} refuses the secret key: check AWS_SECRET_ACCESS_KEY",
    "ExpiredToken|InvalidToken": "the session token is stale or wrong: renew AWS_SESSION_TOKEN",
    "RequestTimeTooSkewed": "this machine's clock differs too much from the store's: set it",
    "AuthorizationHeaderMalformed|PermanentRedirect|redirect without LOCATION": (
        "bucket {bucket} is in another region: set AWS_REGION"
    ),
    "StorageFull|QuotaExceeded": "the store is full: free some space, or raise its quota",
    "AccessDenied|40[13] (Forbidden|Unauthorized)": (
        "access is denied: let these keys, or this role, list, read, write and delete there"
    ),
    "[Cc]ertificate": "the certificate of {endpoint} is not trusted: give its CA in SSL_CERT_FILE",
    "InvalidContentType": "{endpoint} does not speak TLS: write http:// in AWS_ENDPOINT_URL",
    "501 Not Implemented": "{endpoint} lacks what qnd needs of S3, such as conditional writes",
    "InvalidPath|not parse": "a name there has an empty or an illegal part: rename it",
    "invalid list response|InvalidListResponse": _NOT_S3,
}
_NO_KEYS = f"no keys were found: set {_KEYS}, as with --env-from-secret, or use a service account"
_METADATA = "latest/api/token"
_STATUS = re.compile(r"status code: (\d{3})[\w ]*")
_PASSING = re.compile(r"408|409|429|5..")
# An upload is unknown if it was completed, and the answer to that was lost.
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "NoSuchUpload")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_NETWORK = re.compile(r"dns error|Connection refused|timed out|unreachable|No route")


class StoreError(Exception):
    def __init__(self, message: str, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass


class GoneError(Exception):
    """An object was removed or replaced after it had been listed."""


def diagnose(text: str, *, bucket: str, endpoint: str) -> StoreError:
    if _METADATA in text:
        return StoreError(_NO_KEYS, may_pass=True)
    # A file's name must not pass for an error's.
    words = re.sub(r"https?://\S+|<(Key|Resource)>.*?</\1>|path:? \S+", "", text)
    for pattern, cause in _LASTING.items():
        if re.search(pattern, words):
            return StoreError(cause.format(bucket=bucket, endpoint=endpoint))
    status, code = _STATUS.search(words), _CODE.search(words)
    if not status:
        known = _NETWORK.search(words)
        why = known[0].replace("dns error", "unknown host") if known else "broken connection"
        return StoreError(
            f"{endpoint} cannot be reached ({why.lower()}): check AWS_ENDPOINT_URL", True
        )
    if _PASSING.fullmatch(status[1]) or (code and code[1] in _PASSING_CODES):
        return StoreError(f"{endpoint} answers {(code or status)[1]}: check the store", True)
    if code:
        return StoreError(f"{endpoint} answers {code[1]}: check the URL and AWS_ENDPOINT_URL")
    return StoreError(_NOT_S3.format(endpoint=endpoint))
