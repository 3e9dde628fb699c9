"""Made-up keys in the providers' formats. They are drawn at run time, so no file holds one."""

import random
import re
import string

_ALPHANUMERIC = string.ascii_letters + string.digits
_ALPHABETS = {
    "a": _ALPHANUMERIC,
    "l": string.ascii_letters,
    "u": _ALPHANUMERIC + "_-",
    "b": _ALPHANUMERIC + "+/",
    "h": "0123456789abcdef",
    "d": string.digits,
    "C": string.ascii_uppercase + "234567",
}
# `<a36>` stands for 36 characters of the alphabet `a`.
PREFIXED = {
    "openai": "sk-<a20>T3BlbkFJ<a20>",
    "openai project": "sk-proj-<u156>",
    "anthropic": "sk-ant-api03-<u93>AA",
    "openrouter": "sk-or-v1-<h64>",
    "deepseek": "sk-<h32>",
    "hugging face": "hf_<l34>",
    "github": "ghp_<a36>",
    "github app": "ghs_<a36>",
    "github fine-grained": "github_pat_<a22>_<a59>",
    "gitlab": "glpat-<u20>",
    "google": "AIzaSy<u33>",
    "google client": "GOCSPX-<u28>",
    "google access": "ya29.<u120>",
    "aws": "AKIA<C16>",
    "azure client": "<a3>8Q~<u34>",
    "slack": "xoxb-<d12>-<d13>-<a24>",
    "slack webhook": "hooks.slack.com/services/T<C8>/B<C10>/<a24>",
    "stripe": "sk_live_<a24>",
    "stripe webhook": "whsec_<a32>",
    "twilio": "SK<h32>",
    "sendgrid": "SG.<u22>.<u43>",
    "mailgun": "key-<h32>",
    "mailchimp": "<h32>-us14",
    "npm": "npm_<a36>",
    "pypi": "pypi-AgEIcHlwaS5vcmc<u140>",
    "docker": "dckr_pat_<u27>",
    "square": "EAAA<u60>",
    "vercel": "vck_<a56>",
    "resend": "re_<a8>_<a24>",
    "mapbox": "sk.eyJ<a60>.<a22>",
    "sentry": "sntrys_<a150>",
    "heroku": "HRKU-<u60>",
    "groq": "gsk_<a52>",
    "replicate": "r8_<a37>",
    "xai": "xai-<a80>",
    "perplexity": "pplx-<a48>",
    "nvidia": "nvapi-<u64>",
    "elevenlabs": "sk_<h48>",
    "langsmith": "lsv2_pt_<h32>_<h10>",
    "databricks": "dapi<h32>",
    "digitalocean": "dop_v1_<h64>",
    "shopify": "shpat_<h32>",
    "notion": "ntn_<d11><a35>",
    "linear": "lin_api_<a40>",
    "supabase": "sbp_<h40>",
    "vault": "hvs.<u90>",
    "telegram": "<d10>:AA<u33>",
    "discord": "MT<a24>.<u6>.<u38>",
    "jwt": "eyJhbGciOiJIUzI1NiJ9.eyJ<u60>.<u43>",
}
# These have no prefix. The secret is between the braces.
NAMED = [
    "aws_secret_access_key = {<b40>}",
    "My AWS secret access key is {<b40>}, in case you need it.",
    "DefaultEndpointsProtocol=https;AccountName=a;AccountKey={<b86>==};EndpointSuffix=core",
    "https://a.blob.core.windows.net/b?sv=2022-11-02&sig={<a43>%3D}&sp=r",
    "api-key: {<h32>}",
    "export MISTRAL_API_KEY={<a32>}",
    "TWILIO_AUTH_TOKEN='{<h32>}'",
    "HEROKU_API_KEY={<h8>-<h4>-<h4>-<h4>-<h12>}",
    'client = cohere.Client(api_key="{<a40>}")',
    '{"apiKey": "{<h40>}"}',
    '"{\\"access_token\\": \\"{<u40>}\\"}"',
    "The API key for our staging server is {<h64>}.",
    "Use the token `{<a40>}` to log in.",
    "**API key:** {<a32>}",
    "wandb login --api-key {<h40>}",
    "curl -H 'Authorization: Bearer {<h40>}' localhost",
    "Authorization: Basic {<a30>==}",
    "curl -u admin:{<a12>} localhost",
    "https://maps.test/v1?api_key={<h32>}&q=1",
    "postgres://app:{<a12>}@db/main",
    "git clone https://{<h40>}@github.com/a/b",
    "Here is my API key:\n\n```\n{<a32>}\n```",
    "SECRET_KEY = '{django-insecure-<a20>!@#<a9>)$<a9>}'",
    "In Markdown it is {hf\\_<l34>}",
    "redis://:{<l10>}@cache:6379",
    "The password is {<l5>4<l3>&3}.",
    "password: {<l6>7<l3>}",
    "-----BEGIN RSA PRIVATE" + " KEY-----\n{<b64>}\n<b64>\n<b6>==\n-----END RSA PRIVATE KEY-----",
    '"-----BEGIN PRIVATE' + ' KEY-----\\n<b64>\\n{<b64>}\\n-----END PRIVATE KEY-----\\n"',
]


def drawn(form, seed=0):
    """The text of a form, with random characters in its slots."""
    choices = random.Random(f"{form}{seed}").choices
    return re.sub(r"<(\w)(\d+)>", lambda m: "".join(choices(_ALPHABETS[m[1]], k=int(m[2]))), form)


def key(provider, seed=0):
    return drawn(PREFIXED[provider], seed)


def named(form, seed=0):
    """The text of one of NAMED, and the secret in it."""
    before, secret, after = re.fullmatch(r"(?s)(.*)\{([^{}\"]+)\}(.*)", drawn(form, seed)).groups()
    return before + secret + after, secret
