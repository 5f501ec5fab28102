"""The command line that the examples share."""


def parse(parser, **quick):
    """The arguments. ``--quick`` sets those in ``quick``, for a short run that proves little."""
    parser.add_argument("--quick", action="store_true", help="a short run, to see that it works")
    args = parser.parse_args()
    vars(args).update(quick if args.quick else {})
    return args
